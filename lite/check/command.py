"""`lite check`: which runs there are, and what their comparison means for the exit code."""

import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

from lite.check.accepted import RESUME, STEP_COUNT, Accepted
from lite.check.causes import likely_cause, lost_in_resume
from lite.check.comparison import Comparison, compare
from lite.check.plan import Plan, Role
from lite.check.records import Subject
from lite.check.report import describe_difference, print_table, say
from lite.check.runs import Run, Script, preload
from lite.errors import MisconfigurationException, check_count
from lite.precision import precision_name
from lite.runtime.devices import choose_accelerator


class Verdict(IntEnum):
    """The exit codes."""

    AGREES = 0
    DIFFERS = 1
    CANNOT_COMPARE = 2


def check(
    script: str,
    arguments: list[str],
    devices: int | None,
    strategies: Sequence[str | None] | None,
    steps: int,
    accelerator: str | None,
    precision: str | None,
    accept: list[str],
) -> int:
    """Check the script under each strategy, and return the exit code. The arguments are the command's flags."""
    if not os.path.isfile(script):
        raise MisconfigurationException(f"There is no script at {script}.")
    check_count("--steps", steps)
    if devices is not None:
        check_count("--devices", devices, least=2)
    if accelerator is not None:
        accelerator = choose_accelerator(accelerator)
    precision_name(precision)
    preload()
    verdicts: list[Verdict] = []
    for strategy in strategies or [None]:
        if verdicts:
            print()
        with tempfile.TemporaryDirectory(prefix="lite-") as root:
            plan = Plan(Role.PARALLEL, os.path.realpath(root), steps, accelerator, strategy, devices, precision)
            verdicts.append(_check_strategy(Script(script, arguments), plan, tuple(accept)))
    return Verdict.DIFFERS if Verdict.DIFFERS in verdicts else max(verdicts)


def _check_strategy(script: Script, plan: Plan, accept: tuple[str, ...]) -> Verdict:
    parallel = _run_parallel(script, plan)
    if not parallel.steps:
        if parallel.failed:
            return _failed(parallel, "on several processes" if plan.strategy is None else f"under {plan.strategy}")
        return _cannot_compare("the script ended without an optimizer step on a model from `setup`.")
    job = parallel.steps[0].job
    say(f"{plan.strategy or job.strategy} on {job.processes} {job.device} processes, against one process:")
    verdict = _check_against_one_process(script, parallel, accept)
    if job.half_precision:
        say("Half precision hides small differences. `--precision 32` shows them.")
    if RESUME in accept:
        say("Accepted: any difference after a resume, which was not tried.")
    # A strategy that depends on the process count still has to resume exactly.
    elif plan.autosave_marker.exists() and not parallel.failed and verdict is not Verdict.DIFFERS:
        resume_verdict = _check_resume(script, parallel)
        if resume_verdict is not Verdict.AGREES:
            return resume_verdict
    return verdict


def _run_parallel(script: Script, plan: Plan) -> Run:
    """A fork of this process is quick, but only serves a script that starts its own ranks."""
    run = script.run(plan)
    if run.steps or not run.failed or plan.own_start_marker.exists():
        return run
    devices = int(plan.count_file.read_text()) if plan.count_file.exists() else plan.devices or 2
    shutil.rmtree(plan.folder)
    return script.run(replace(plan, devices=devices, uses_lite_run=True))


def _check_against_one_process(script: Script, parallel: Run, accept: tuple[str, ...]) -> Verdict:
    job = parallel.steps[0].job
    reference, comparisons, accepted = _run_reference(script, parallel, accept)
    print_table(comparisons)
    for note in parallel.notes:
        say(f"Lite said: {note}")
    on_several = f"on {job.processes} processes"
    if comparisons and comparisons[-1].first_difference is not None:
        return _explain_difference(comparisons[-1], parallel, on_several)
    if parallel.failed:
        return _failed(parallel, on_several)
    if reference.failed:
        return _failed(reference, f"on one process, with the batches of {job.data_count} ranks as one,")
    if len(reference.steps) != len(parallel.steps):
        if STEP_COUNT not in accept:
            say(f"The script's last step is {_count(parallel)} {on_several}, and {_count(reference)} on one.")
            say("Likely cause: the data is split twice, or the number of steps depends on the process count.")
            return Verdict.DIFFERS
        accepted.used.append(STEP_COUNT)
    say(f"All {len(comparisons)} steps agree{' in all else' if accepted.used else ''}.")
    if accepted.used:
        say(f"Accepted: a difference in {', '.join(f'`{name}`' for name in accepted.used)}.")
    if unused := [name for name in accept if name not in (*accepted.used, RESUME)]:
        say(f"No difference matched {', '.join(f'`--accept {name}`' for name in unused)}.")
    if accepted.not_compared:
        effects = ", ".join(subject for subject in Subject if subject in accepted.not_compared)
        say(f"Not compared from there on, since they follow from it: {effects}.")
    for assumption in sorted(parallel.plan.assumptions() | reference.plan.assumptions()):
        say(f"This assumes {assumption}")
    if not parallel.has_loader and _ranks_repeat_each_other(parallel):
        say("All ranks compute the same losses, so more of them gain nothing. `setup_dataloaders` splits the data.")
    return Verdict.AGREES


def _explain_difference(comparison: Comparison, parallel: Run, on_several: str) -> Verdict:
    job = comparison.actual.job
    subject = comparison.first_difference
    assert subject is not None
    say(describe_difference(comparison, on_several, "on one"))
    if not job.synchronous:
        return _cannot_compare(f"{job.strategy} is not synchronous, so it need not train as one process does.")
    if not parallel.has_loader and _data_may_explain(comparison):
        return _cannot_compare(
            "the script takes no batches from a loader that went through `setup_dataloaders`, so one process "
            "cannot be given the samples of all ranks."
        )
    if parallel.plan.unbatched_marker.exists() and subject is Subject.SAMPLES:
        return _cannot_compare("with `batch_size=None`, one process cannot be given the batches of all ranks as one.")
    say(f"Likely cause: {likely_cause(comparison, parallel.notes)}")
    name = comparison.gaps[subject].name or subject.name.lower()
    say(f"If this difference is meant, pass `--accept {shlex.quote(name)}`.")
    return Verdict.DIFFERS


def _data_may_explain(comparison: Comparison) -> bool:
    """Whether a difference may only mean that the script has chosen other samples on one process."""
    if comparison.first_difference in (Subject.START, Subject.SETTINGS):
        return False
    return Subject.LOSS not in comparison.gaps or comparison.differs(Subject.LOSS)


def _ranks_repeat_each_other(run: Run) -> bool:
    for step in run.steps:
        losses = {tuple(loss.value for loss in share.losses) for share in step.shares}
        if len(step.shares) == 1 or len(losses) > 1 or not step.losses:
            return False
    return True


def _run_reference(script: Script, parallel: Run, accept: tuple[str, ...]) -> tuple[Run, list[Comparison], Accepted]:
    plan = replace(parallel.plan, role=Role.REFERENCE, accelerator=parallel.steps[0].job.device)
    reference = script.run(plan)
    accepted = Accepted(accept)
    comparisons = compare(parallel.steps, reference.steps, accepted)
    if comparisons and reference.steps[0].sample_count > parallel.steps[0].sample_count:
        # The script may keep its steps equal by itself, with more batches in each where it has fewer processes.
        unscaled = script.run(replace(plan, role=Role.UNSCALED_REFERENCE))
        first_step = compare(parallel.steps[:1], unscaled.steps, Accepted())
        if first_step and not first_step[0].differs(Subject.SAMPLES):
            accepted = Accepted(accept)
            return unscaled, compare(parallel.steps, unscaled.steps, accepted), accepted
    return reference, comparisons, accepted


def _check_resume(script: Script, whole: Run) -> Verdict:
    total = len(whole.steps)
    # The stop may come one step late, and a lost schedule shows only in the second step after the resume.
    middle = max(1, min(total // 2, total - 3))
    stopped = script.run(replace(whole.plan, role=Role.STOPPED, steps=total, signal_after=middle))
    done = len(stopped.steps)
    if stopped.failed and stopped.exit_code != 128 + signal.SIGTERM:
        return _failed(stopped, "when it was told to stop")
    if done >= total:
        return _cannot_compare(
            f"the resume was not tried, since `saver.step()` did not stop the script from step {middle} to step "
            f"{total}. Raise `--steps`."
        )
    print()
    say(f"Stopped after step {done} and resumed, against the run that went through:")
    resumed = script.run(replace(whole.plan, role=Role.RESUMED, steps=whole.plan.steps - done))
    comparisons = compare(resumed.steps, whole.steps[done:], Accepted(), first_number=done + 1)
    print_table(comparisons)
    if comparisons and comparisons[-1].first_difference is not None:
        say(describe_difference(comparisons[-1], "after the resume", "without it"))
        for lost in lost_in_resume(comparisons[-1]):
            say(f"Did not come back: {lost}")
        return Verdict.DIFFERS
    if resumed.failed:
        say("The script cannot resume. Its last lines were:")
        print(resumed.last_lines)
        return Verdict.DIFFERS
    if done + len(resumed.steps) != total:
        say(f"The script's last step is {total} without the resume, and {_count(resumed, done)} with it.")
        say("Did not come back: its count of epochs or steps. Loop by `loader.epoch` or `saver.steps`.")
        return Verdict.DIFFERS
    say("The resume agrees.")
    return Verdict.AGREES


def _count(run: Run, earlier: int = 0) -> str:
    count = earlier + len(run.steps)
    return f"at least {count}" if len(run.steps) >= run.plan.steps else str(count)


def _failed(run: Run, where: str) -> Verdict:
    _cannot_compare(f"the script failed {where} before it completed step {len(run.steps) + 1}. Its last lines were:")
    print(run.last_lines, flush=True)
    return Verdict.CANNOT_COMPARE


def _cannot_compare(reason: str) -> Verdict:
    say(f"Cannot compare: {reason}")
    return Verdict.CANNOT_COMPARE

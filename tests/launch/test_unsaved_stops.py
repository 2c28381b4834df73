"""A stop signal that comes before `autosave` has taken it over."""

import signal

import pytest

from tests.launch.test_preemption import LOST
from tests.support import run_script, write_script

SRUN = {"SLURM_NTASKS": 1, "SLURM_PROCID": 0, "SLURM_STEP_ID": 0}
SIGNALLED = """
    import os, signal, sys
    from lite import LightningLite

    number = signal.Signals[sys.argv[1]]

    def save_and_stop(lite):
        saver = lite.autosave("saves", {"step": 0}, every=100)
        signal.raise_signal(number)
        saver.step()

    if "ignores" in sys.argv:
        signal.signal(number, signal.SIG_IGN)
    lite = LightningLite("cpu")
    if "child" in sys.argv and os.fork():
        sys.exit(-os.waitstatus_to_exitcode(os.wait()[1]))
    try:
        if "saves" in sys.argv:
            lite.launch(save_and_stop)
    finally:
        signal.raise_signal(number)
"""


@pytest.mark.parametrize(
    ("arguments", "env", "code", "ending"),
    [
        ("SIGUSR1", {}, 1, LOST),
        ("SIGTERM", SRUN, 1, LOST.replace("USR1", "TERM")),
        ("SIGTERM", {}, -signal.SIGTERM, ""),
        ("SIGUSR1 ignores", {}, 0, ""),
        ("SIGTERM child", SRUN, signal.SIGTERM, ""),
        ("SIGUSR1 saves", {}, 138, "on SIGUSR1, and stopping.\n"),
    ],
)
def test_a_signal_that_no_autosave_takes_does_not_pass_for_a_saved_stop(arguments, env, code, ending, tmp_path):
    script = write_script(tmp_path, SIGNALLED)
    result = run_script(script, *arguments.split(), env=env, cwd=tmp_path, check=False)
    assert result.returncode == code and result.stdout.endswith(ending), result.stdout
    assert result.stdout.count("\n") == ending.count("\n") + ("saves" in arguments)  # it acknowledges the signal

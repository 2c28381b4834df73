"""Lite beside hand-written PyTorch, Fabric and Accelerate. docs/speed.md gives the method."""

import argparse
import json
import multiprocessing
import os
from functools import partial
from pathlib import Path

import torch

from benchmarks import checks, chores, loops, scale, steps
from lite import LightningLite
from lite.strategy import make_strategy

CHARTED = {
    "one process": "1 process\ntiny MLP",
    "ddp linear": "2 processes\n6 x Linear",
    "ddp transformer": "2 processes\ntransformer",
}
COLORS = {"PyTorch": "#999999", "Lite": "#0072b2", "Fabric": "#cc79a7", "Accelerate": "#e69f00"}
BAR_WIDTH = 0.2


def on_ranks(accelerator, devices, function, *args, strategy="ddp", **kwargs):
    chosen = make_strategy(strategy)
    chosen.start_method = "fork"
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    return LightningLite(accelerator, chosen, devices).launch(function, *args, **kwargs)


def cases(accelerator):
    """Each case is a function that returns one row for each of its sides."""
    on_gpu = accelerator == "cuda"
    devices = min(2, torch.cuda.device_count()) if on_gpu else 2
    pair = partial(on_ranks, accelerator, devices)
    ddp = partial(steps.ddp, steps=10 if on_gpu else 3)
    # A tiny step takes four times as long on a GPU, where the host launches each kernel.
    tiny_rounds = {"rounds": 40, "steps": 50} if on_gpu else {}
    found = {
        "one process": partial(steps.one_process, accelerator, **tiny_rounds),
        "tiny step": partial(pair, loops.tiny_step),
        "ddp linear": partial(pair, ddp, "linear"),
        "ddp transformer": partial(pair, ddp, "transformer"),
        "ddp_sharded linear": partial(pair, ddp, "linear", with_rivals=False, strategy="ddp_sharded"),
        "fsdp linear": partial(pair, steps.engine, "fsdp", "linear", strategy="fsdp"),
    }
    for name in ("fsdp", "ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3"):
        found[f"engine {name}"] = partial(pair, steps.engine, name, strategy=name)
    found["reproducible"] = partial(pair, checks.reproducible)
    found["replica check"] = partial(pair, checks.replica_check)
    found["checkpoint pause"] = partial(chores.checkpoint_pause, accelerator)
    if devices > 1:
        for call in ("all_gather", "all_reduce"):
            found[call] = partial(pair, steps.collectives, call)
    return found | (gpu_cases() if on_gpu else cpu_cases())


def gpu_cases():
    return {
        "input in memory": partial(loops.input_heavy, workers=0, reads_loss=False),
        "input from workers": partial(loops.input_heavy, workers=4, reads_loss=False),
        "input from workers, loss read": partial(loops.input_heavy, workers=4, reads_loss=True),
    }


def cpu_cases():
    on_cpus = partial(on_ranks, "cpu")
    brief_ddp = partial(steps.ddp, rounds=6, steps=2, with_rivals=False)
    through_gloo = partial(without_shared_memory, on_cpus, 2)
    against_ddp = partial(steps.ddp, work="five linears", rounds=50, with_rivals=False)
    found = {
        "gloo tiny step": partial(through_gloo, loops.tiny_step, rounds=60),
        "gloo ddp": partial(through_gloo, against_ddp),
        "gloo fsdp": partial(through_gloo, steps.engine, "fsdp", "five linears", strategy="fsdp"),
        "gloo sharded": partial(through_gloo, against_ddp, strategy="ddp_sharded"),
    }
    for form, sharded in {"file": False, "folder": True}.items():
        found[f"verified load {form}, resume"] = partial(chores.verified_load, sharded, with_optimizer=True)
        found[f"verified load {form}, weights"] = partial(chores.verified_load, sharded, with_optimizer=False)
    found["import"] = chores.imports
    found["start"] = chores.start
    for millions in (1, 10):
        found[f"sharding {millions}M"] = partial(on_cpus, 2, chores.sharding, millions * 10**6)
    found["weighted sampler 10M"] = partial(on_cpus, 2, chores.weighted_first_batch, 10**7)
    found["scaling model x10"] = partial(on_cpus, 2, brief_ddp, "linear x10")
    found["scaling reproducible 4"] = partial(on_cpus, 4, checks.reproducible, rounds=8, steps=3)
    for count in (2, 4, 8):
        found[f"bytes sent {count}"] = partial(bytes_sent, count)
        found[f"scaling step {count}"] = partial(on_cpus, count, brief_ddp, "linear")
        found[f"scaling all_reduce {count}"] = partial(on_cpus, count, steps.collectives, "all_reduce", rounds=8)
    return found


def without_shared_memory(case, *args, **kwargs):
    """The path that GPUs, and CPU ranks on several machines, take."""
    os.environ["LITE_SHARED_MEMORY"] = "0"
    return case(*args, **kwargs)


def bytes_sent(ranks):
    return {call: {"bytes": count} for call, count in scale.meeting_bytes([ranks])[ranks].items()}


def in_own_process(case):
    """The other frameworks keep global state, so no two cases share a process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(case()))
    process.start()
    sender.close()  # so that a case which fails ends the wait
    result = receiver.recv()
    process.join()
    return result


def cell(side, row):
    if "bytes" in row:
        return f"{side} {row['bytes']:.0f} B"
    memory = f", {row['mb']:.0f} MB" if "mb" in row else ""
    return f"{side} {row['ratio']:.3f} ({row['low']:.3f}-{row['high']:.3f}), {row['ms']:.3f} ms{memory}"


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    shown = [name for name in CHARTED if name in results]
    for position, (side, color) in enumerate(COLORS.items()):
        offset = (position - (len(COLORS) - 1) / 2) * BAR_WIDTH
        places = [index + offset for index in range(len(shown))]
        ratios = [results[name][side]["ratio"] for name in shown]
        bars = axes.bar(places, ratios, BAR_WIDTH, label=side, color=color)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(shown)), [CHARTED[name] for name in shown])
    axes.set_ylabel("step time / hand-written\n(lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLORS), frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose name starts with one of these")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--chart", help="draw the step times into this image")
    args = parser.parse_args()
    results = {}
    for name, case in cases(args.accelerator).items():
        if not name.startswith(tuple(args.only)):
            continue
        results[name] = in_own_process(case)
        cells = [cell(side, row) for side, row in results[name].items()]
        print(f"{name}: {' | '.join(cells)}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()

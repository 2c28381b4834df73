"""Peak memory of loading, accumulating and publishing a model that no rank holds whole. See docs/speed.md."""

import argparse
import ctypes
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.memory import M_MMAP_THRESHOLD, MB, peak, restart_peak
from lite import LightningLite
from lite.cli.export import export
from lite.strategy import make_strategy

CPU = torch.device("cpu")
WINDOW = 4


def config(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": width * 5 // 2, "num_hidden_layers": layers}
    return LlamaConfig(**sizes, vocab_size=4096, num_attention_heads=8, tie_word_embeddings=True)


def write_models(lite, folder, args):
    """In bfloat16, as the hub has them. Returns the large one's size in float32."""
    LlamaForCausalLM(config(64, 2)).bfloat16().save_pretrained(folder / "tiny" / "hub")
    model = LlamaForCausalLM(config(args.width, args.layers)).bfloat16()
    model.save_pretrained(folder / "large" / "hub")
    return 4 * model.num_parameters()


def load_and_publish(lite, folder):
    """The peaks above the level at the start, which include this rank's shards."""
    peaks = {}
    idle = restart_peak(CPU)
    with lite.init_module():
        model = LlamaForCausalLM.from_pretrained(folder / "hub", dtype=torch.float32)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.0))
    peaks["load"] = peak(CPU) - idle

    restart_peak(CPU)
    lite.load_raw(folder / "hub", model)
    peaks["load_raw"] = peak(CPU) - idle

    restart_peak(CPU)
    lite.save_pretrained(model, folder / "saved")
    peaks["save_pretrained"] = peak(CPU) - idle
    lite.save({"model": model}, folder / "checkpoint", sharded=True)

    for batches in (1, WINDOW):
        loader = lite.setup_dataloaders(DataLoader(torch.arange(4 * batches * lite.world_size).view(-1, 4)))
        restart_peak(CPU)
        for window in lite.accumulate(loader, batches):
            lite.forward_backward(window, lambda tokens: model(tokens, use_cache=False).logits.mean())
            optimizer.step()
            optimizer.zero_grad()
        peaks[batches] = peak(CPU) - idle
    return {name: lite.all_gather(used).max().item() for name, used in peaks.items()}


def export_checkpoint(lite, folder):
    idle = restart_peak(CPU)
    with redirect_stdout(None):
        export(str(folder / "checkpoint"), str(folder / "exported"), key=None, trust=False)
    return peak(CPU) - idle


def after_warm_up(lite, measure, folder):
    """The idle process has all the code loaded, from a run on a tiny model."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    measure(lite, folder / "tiny")
    return measure(lite, folder / "large")


def check_weights(folder):
    expected = load_file(folder / "hub" / "model.safetensors")
    for name in ("saved", "exported"):
        found = load_file(folder / name / "model.safetensors")
        if found.keys() != expected.keys() or not all(torch.equal(found[key], expected[key]) for key in found):
            raise SystemExit(f"The {name} folder holds other weights than were loaded.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--layers", type=int, default=24)
    args = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()

    def launch(name, devices, *arguments):
        strategy = make_strategy(name)
        strategy.start_method = "fork"
        return LightningLite("cpu", strategy, devices).launch(*arguments)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = launch("ddp", 1, write_models, folder, args)
        peaks = launch(args.strategy, args.devices, after_warm_up, load_and_publish, folder)
        exported = launch("ddp", 1, after_warm_up, export_checkpoint, folder)
        check_weights(folder / "large")

    rows = {
        "`from_pretrained` with a change of dtype, and `setup`": peaks["load"],
        "`load_raw` of the hub folder": peaks["load_raw"],
        "`save_pretrained`": peaks["save_pretrained"],
        "`lite export`": exported,
        "A window of 1 batch": peaks[1],
        f"A window of {WINDOW} batches": peaks[WINDOW],
    }
    print(
        f"A Llama of {size / MB:.0f} MB, `{args.strategy}` on {args.devices} cpu processes, torch {torch.__version__}"
    )
    print("| Peak on the largest rank | MB | Whole models |\n|---|---|---|")
    for label, used in rows.items():
        print(f"| {label} | {used / MB:.0f} | {used / size:.2f} |")
    print(f"A window of {WINDOW} against a window of 1: {peaks[WINDOW] / peaks[1]:.2f}")


if __name__ == "__main__":
    main()

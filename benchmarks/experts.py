"""A Mixtral's step with spread experts against transformers' own expert parallelism. See docs/speed.md."""

import argparse
import tempfile

import torch
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.distributed import DistributedConfig
from transformers.utils.logging import disable_progress_bar

from benchmarks.meshes import VOCABULARY, elements_held, loss_of, peaks, step, use_one_thread_and_the_process_group
from benchmarks.steps import adamw, settle
from benchmarks.timing import check_same_weights, interleaved, summary
from lite import LightningLite
from lite.strategies import MeshStrategy

#: The number of ranks, and `expert`.
MESHES = [(2, 2), (4, 2)]


def save_mixtral(folder, args):
    torch.manual_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": 2 * args.width, "num_hidden_layers": args.layers}
    config = MixtralConfig(vocab_size=VOCABULARY, num_attention_heads=8, use_cache=False, **sizes)
    MixtralForCausalLM(config).save_pretrained(folder)


def make_sides(lite, folder, args):
    """As in `benchmarks.meshes`."""
    ours = MixtralForCausalLM.from_pretrained(folder).train()
    ours, our_optimizer = lite.setup(ours, adamw(ours.parameters()))
    spread = DistributedConfig(fsdp_size=lite.world_size, ep_size=lite.strategy.expert)
    theirs = MixtralForCausalLM.from_pretrained(folder, distributed_config=spread).train()
    groups = {}  # torch's foreach kernels take no mixture of meshes
    for weight in theirs.parameters():
        groups.setdefault(weight.device_mesh, []).append(weight)
    their_optimizer = adamw([{"params": weights} for weights in groups.values()])
    generator = torch.Generator().manual_seed(lite.global_rank)
    tokens = torch.randint(VOCABULARY, (args.batch_size, args.length + 1), generator=generator).to(lite.device)

    def loss(model):
        return loss_of(model(tokens[:, :-1]).logits, tokens[:, 1:])

    return {
        "transformers": (theirs, their_optimizer, lambda: loss(theirs).backward()),
        "Lite": (ours, our_optimizer, lambda: lite.backward(loss(ours))),
    }


def measure(lite, folder, args):
    sides = make_sides(lite, folder, args)
    runs = {name: lambda side=side: step(*side) for name, side in sides.items()}
    for run in runs.values():
        run()
    times = interleaved(runs, args.rounds, lambda: settle(lite.device))

    weights = {name: [weight.full_tensor() for weight in model.parameters()] for name, (model, *_) in sides.items()}
    check_same_weights(weights, 1e-3)
    in_one_process = 3 * sum(weight.numel() for weight in weights["Lite"])  # AdamW keeps two numbers per weight
    held = {name: lite.all_gather(elements_held(*side[:2])).max().item() for name, side in sides.items()}
    return summary(times, "transformers"), {name: count / in_one_process for name, count in held.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=12)
    args, _ = parser.parse_known_args(argv)  # `make bench-mesh` passes on those of benchmarks.meshes too
    use_one_thread_and_the_process_group()
    disable_progress_bar()
    start_method = "fork" if args.accelerator == "cpu" else "spawn"

    print("| Mesh | transformers, ms | Lite / transformers (quartiles) | Peak MB: Lite, theirs | Held, times N |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        save_mixtral(folder, args)
        for ranks, expert in MESHES:
            strategy = MeshStrategy(expert=expert, start_method=start_method)
            lite = LightningLite(args.accelerator, strategy, ranks)
            rows, held = lite.launch(measure, folder, args)
            memory = "{Lite:.0f}, {transformers:.0f}".format(**lite.launch(peaks, make_sides, folder, args))
            ratio = "{ratio:.2f} ({low:.2f}-{high:.2f})".format(**rows["Lite"])
            shares = f"{held['Lite'] * ranks:.2f}, {held['transformers'] * ranks:.2f}"
            mesh = f"shard={ranks},expert={expert}"
            print(f"| `{mesh}` | {rows['transformers']['ms']:.0f} | {ratio} | {memory} | {shares} |", flush=True)


if __name__ == "__main__":
    main()

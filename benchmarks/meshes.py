"""A Llama's step on a mesh against the same mesh written by hand, and what each rank holds. See docs/speed.md."""

import argparse
import ctypes
import math
import os

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import contexts
from benchmarks.memory import M_MMAP_THRESHOLD, peak, restart_peak
from benchmarks.pipelines import Stage, is_held, window_runner
from benchmarks.steps import adamw, settle
from benchmarks.timing import check_same_weights, interleaved, summary
from lite import LightningLite
from lite.strategies import MeshStrategy
from lite.tensors.pages import release_freed_memory

VOCABULARY = 4096
WARM_UP_ROUNDS = 2
AXES = ("pipeline", "shard", "tensor")
MESHES = ["shard=2", "tensor=2", "pipeline=2", "shard=2,tensor=2", "shard=2,pipeline=2", "tensor=2,pipeline=2"]
MESHES += ["context=2"]


def llama(args):
    torch.manual_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_hidden_layers": args.layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, use_cache=False, **sizes))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def spread_by_hand(stage, mesh):
    """As torch's tutorial and torchtitan do it. Returns the optimizer."""
    if mesh["tensor"].size() > 1:
        plan = {f"layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
        plan |= {f"layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        if stage.embed_tokens is not None:
            plan["embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        if stage.lm_head is not None:
            plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(stage, mesh["tensor"], plan)
    if mesh["shard"].size() > 1 or mesh.size() == 1:  # on one process Lite keeps FSDP too
        for layer in (*stage.layers, stage):
            fully_shard(layer, mesh=mesh["shard"])
    # torch's foreach kernels take no mixture of meshes.
    groups = {}
    for weight in stage.parameters():
        groups.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    return adamw([{"params": weights} for weights in groups.values()])


def elements_held(model, optimizer):
    """Of this rank's weights and optimizer state."""
    states = [value for entry in optimizer.state.values() for value in entry.values()]
    tensors = [tensor for tensor in (*model.parameters(), *states) if is_held(tensor)]
    return sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel() for tensor in tensors)


def step(model, optimizer, compute_gradients):
    compute_gradients()
    optimizer.step()
    optimizer.zero_grad()


def peaks(lite, make_sides, *arguments):
    """Each side's largest rank, in megabytes: its weights and optimizer state, and what a step adds at its peak."""
    # This slows allocations down, so it has a job of its own. Otherwise glibc would keep freed blocks.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    megabytes = {}
    for name, side in make_sides(lite, *arguments).items():
        for _ in range(WARM_UP_ROUNDS):
            step(*side)
        release_freed_memory()
        idle = restart_peak(lite.device)
        step(*side)
        used = peak(lite.device) - idle + torch.float32.itemsize * elements_held(*side[:2])
        megabytes[name] = lite.all_gather(used).max().item() / 1e6
    return megabytes


def use_one_thread_and_the_process_group():
    """The other sides have no shared memory, so Lite does without too, unless the environment asks for it."""
    os.environ.setdefault("LITE_SHARED_MEMORY", "0")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def loader_of(lite, sizes, args, windows):
    """Every window has the same samples, so the hand-written side needs only the first."""
    samples = args.batches * args.batch_size * sizes.get("shard", 1)
    tokens = torch.randint(VOCABULARY, (samples, args.length + 1), generator=torch.Generator().manual_seed(0))
    tokens = tokens.repeat(windows, 1)
    return lite.setup_dataloaders(DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), args.batch_size))


def make_sides(lite, sizes, args):
    """For each side, its model, its optimizer, and the function that computes one step's gradients."""
    ours = llama(args)
    whole = llama(args)
    if "context" in sizes:
        return contexts.make_sides(lite, ours, whole, next(iter(loader_of(lite, sizes, args, windows=1))))
    ours, our_optimizer = lite.setup(ours, adamw(ours.parameters()))
    shape = tuple(sizes.get(axis, 1) for axis in AXES)
    new_groups = dict.fromkeys(AXES, torch.distributed.get_backend())  # with torch's defaults, unlike Lite's group
    mesh = init_device_mesh(lite.device.type, shape, mesh_dim_names=AXES, backend_override=new_groups)
    theirs = Stage(whole, ours).to(lite.device)
    their_optimizer = spread_by_hand(theirs, mesh)

    batches = list(loader_of(lite, sizes, args, windows=1))
    all_steps = (args.rounds + WARM_UP_ROUNDS) * args.steps
    windows = iter(lite.accumulate(loader_of(lite, sizes, args, all_steps), args.batches))

    def our_loss(batch):
        return loss_of(ours(batch[0]).logits, batch[1])

    def our_window():
        lite.forward_backward(next(windows), our_loss)

    if "pipeline" in sizes:
        their_window = window_runner(theirs, mesh["pipeline"], lite.device, batches, loss_of)
        return {"by hand": (theirs, their_optimizer, their_window), "Lite": (ours, our_optimizer, our_window)}
    inputs, targets = batches[0]
    return {
        "by hand": (theirs, their_optimizer, lambda: loss_of(theirs(inputs), targets).backward()),
        "Lite": (ours, our_optimizer, lambda: lite.backward(our_loss(batches[0]))),
    }


def measure(lite, sizes, args):
    sides = make_sides(lite, sizes, args)

    def steps(name):
        for _ in range(args.steps):
            step(*sides[name])

    runs = {name: lambda name=name: steps(name) for name in sides}
    for run in runs.values():  # with the round that `interleaved` drops, these are the steps that Lite checks most
        run()
    times = interleaved(runs, args.rounds, lambda: settle(lite.device))

    theirs, _, _ = sides["by hand"]
    ours, our_optimizer, _ = sides["Lite"]
    their_weights = [getattr(weight, "full_tensor", weight.detach)() for weight in theirs.parameters()]
    held = [is_held(weight) for weight in ours.parameters()]
    with lite.whole_weights(ours):
        our_weights = [weight for weight, is_ours in zip(ours.parameters(), held, strict=True) if is_ours]
        check_same_weights({"by hand": their_weights, "Lite": our_weights}, 1e-3)

    in_one_process = 3 * sum(weight.numel() for weight in ours.parameters())  # AdamW keeps two numbers per weight
    largest = lite.all_gather(elements_held(ours, our_optimizer)).max().item()
    return summary(times, "by hand", args.steps), largest / in_one_process


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--meshes", nargs="+", default=MESHES, help="sizes of shard, tensor and pipeline, or of context"
    )
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--batches", type=int, default=4, help="per step of a mesh that names `pipeline`")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1, help="per round")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    use_one_thread_and_the_process_group()
    start_method = "fork" if args.accelerator == "cpu" else "spawn"

    print("| Mesh | By hand, ms | Lite / by hand (quartiles) | Peak MB: Lite, by hand | Held per rank, times N |")
    print("|---|---|---|---|---|", flush=True)
    for mesh in args.meshes:
        sizes = {axis: int(size) for axis, size in (entry.split("=") for entry in mesh.split(","))}
        ranks = math.prod(sizes.values())
        strategy = MeshStrategy(**sizes, start_method=start_method)
        lite = LightningLite(args.accelerator, strategy, ranks)
        rows, share = lite.launch(measure, sizes, args)
        memory = "{Lite:.0f}, {by hand:.0f}".format(**lite.launch(peaks, make_sides, sizes, args))
        ratio = "{ratio:.2f} ({low:.2f}-{high:.2f})".format(**rows["Lite"])
        print(f"| `{mesh}` | {rows['by hand']['ms']:.0f} | {ratio} | {memory} | {share * ranks:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""The context axis written by hand, for `benchmarks.meshes`, and its activations against one process's."""

import argparse
import itertools
import os
import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from benchmarks.steps import adamw
from lite import LightningLite
from lite.strategies import MeshStrategy
from lite.tensors.operators import tensors_in

PLAIN = (torch.Tensor, torch.nn.Parameter)


class Swap(torch.autograd.Function):
    """An all-to-all that splits one dimension and joins another."""

    @staticmethod
    def forward(context, tensor, split, joined):
        context.way_back = joined, split
        sent = torch.stack(tensor.chunk(dist.get_world_size(), split))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return torch.cat(received.unbind(), joined)

    @staticmethod
    def backward(context, gradient):
        return Swap.apply(gradient, *context.way_back), None, None


def ulysses_attention(layer, query, key, value, mask, **_):
    query, key, value = (Swap.apply(tensor, 1, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return Swap.apply(output, 2, 1).transpose(1, 2), None


def make_sides(lite, ours, theirs, batch):
    """As in `benchmarks.meshes`. On both sides a rank computes the loss of its own tokens."""
    inputs, targets = batch
    ours, our_optimizer = lite.setup(ours, adamw(ours.parameters()), keep_logits=False)
    AttentionInterface.register("ulysses", ulysses_attention)
    theirs.set_attn_implementation("ulysses")
    mesh = init_device_mesh(lite.device.type, (lite.world_size,))
    for layer in (*theirs.model.layers, theirs):
        fully_shard(layer, mesh=mesh)
    own = torch.arange(inputs.shape[1], device=lite.device).chunk(lite.world_size)[lite.global_rank]

    def by_hand():
        logits = theirs(inputs[:, own], position_ids=own[None]).logits
        F.cross_entropy(logits.flatten(0, 1), targets[:, own].flatten()).backward()

    def with_lite():
        lite.backward(ours(inputs, labels=inputs, shift_labels=targets.contiguous()).loss)

    return {"by hand": (theirs, adamw(theirs.parameters()), by_hand), "Lite": (ours, our_optimizer, with_lite)}


class NewMemory(TorchDispatchMode):
    """Counts the bytes that operators have allocated inside, for as long as those live."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0

    @property
    def live(self):
        return sum(self.sizes.copy().values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args) if type(tensor) in PLAIN}
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage() if type(tensor) is torch.Tensor and not tensor.is_meta else None
            if storage is not None and id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, self.live)
        return result


def activations(lite, length):
    """For each case, the bytes that a forward keeps for its backward, and the step's peak. The weights are tiny."""
    results = {}
    for recomputes, is_padded in itertools.product((False, True), repeat=2):
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
        if recomputes:
            model.activation_checkpointing_enable()
        model = lite.setup(model, keep_logits=False)
        tokens = torch.arange(8 * length).view(8, length) % 256
        mask = torch.ones_like(tokens)
        mask[0, : 9 * is_padded] = 0
        for _ in range(2):  # the first step has the trial
            with NewMemory() as memory:
                loss = model(tokens, mask, labels=tokens).loss
                kept = memory.live
                lite.backward(loss)
                del loss
        results[recomputes, is_padded] = kept, memory.peak
    return results


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args(argv)
    os.environ.setdefault("LITE_SHARED_MEMORY", "0")
    torch.set_num_threads(1)
    alone = LightningLite("cpu").launch(activations, args.length)
    print("| Mesh | Checkpointing | Padding | Kept for the backward, times N | Peak, times N |\n|---|---|---|---|---|")
    for ranks in args.ranks:
        strategy = MeshStrategy(context=ranks, start_method="fork")
        for case, sizes in LightningLite("cpu", strategy, ranks).launch(activations, args.length).items():
            settings = ["yes" if setting else "no" for setting in case]
            ratios = [f"{ranks * size / whole:.2f}" for size, whole in zip(sizes, alone[case], strict=True)]
            print(f"| `context={ranks}` | {' | '.join(settings + ratios)} |", flush=True)


if __name__ == "__main__":
    main()

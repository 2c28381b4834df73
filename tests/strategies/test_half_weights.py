"""Under a mixed precision, FSDP gathers in half precision what autocast would round, and nothing else."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lite import CollectiveError
from lite.strategies.mesh import shared_memory
from tests.support import Cases, assert_close, on_ranks, through_shared_memory

pytestmark = pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
TOKENS = torch.arange(24).view(2, 3, 4) % 7


class Block(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 9)
        self.down = nn.Linear(9, 8)
        self.unused = nn.Linear(3, 3)
        self.use = use

    def forward(self, x):
        return x + self.down(self.use(self, self.norm(x)).tanh())


def plainly(block, x):
    return block.up(x)


def without_autocast(block, x):
    with torch.autocast("cpu", enabled=False):
        return block.up(x)


def also_for_its_norm(block, x):
    return block.up(x) / block.up.weight.norm()


def for_its_dtype(block, x):
    return block.up(x.to(block.up.weight.dtype).sin())


def written_to(block, x):
    block.up.weight.data.mul_(0.999)
    return block.up(x)


def copied(block, x):
    return block.up(x) + copy.deepcopy(block.up.bias) + pickle.loads(pickle.dumps(block.down.bias)).sum()


def recomputed(block, x):
    return checkpoint(block.up, x, use_reentrant=False)


class Net(nn.Module):
    def __init__(self, use=plainly):
        super().__init__()
        self.embedding = nn.Embedding(7, 8)
        self.blocks = nn.ModuleList([Block(use), Block(use)])
        self.out = nn.Linear(8, 8)
        self.head = nn.Linear(8, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.out(x)).flatten(0, 1), tokens.flatten())

    def size_of_out(self):
        return self.out.weight.square().sum()


def build(use=plainly):
    torch.manual_seed(0)
    return Net(use)


def prepare(lite, net):
    return lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))


def train(lite, net):
    model, optimizer = prepare(lite, net)
    for _ in range(2):
        lite.backward(model(TOKENS[lite.global_rank]))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def train_plainly(net):
    """Each rank's gradient is rounded by itself."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):
        before = {name: value.clone() for name, value in net.state_dict().items()}
        for tokens in TOKENS:
            net.load_state_dict(before)  # a write in the forward happens once on each rank
            with torch.autocast("cpu", torch.bfloat16):
                loss = net(tokens)
            (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.state_dict()


USES = {
    use.__name__: use
    for use in (plainly, without_autocast, also_for_its_norm, for_its_dtype, written_to, copied, recomputed)
}
cases = Cases({name: lambda lite, use=use: train(lite, build(use)) for name, use in USES.items()})


@cases.add
def compiled_blocks(lite):
    net = build()
    for block in net.blocks:
        block.compile(backend="aot_eager")
    return train(lite, net)


@cases.add
def hooked_weights(lite):
    net = build()
    net.blocks[0].up.weight.register_hook(lambda gradient: gradient if gradient.dtype == torch.float32 else 1 / 0)
    return train(lite, net)


@pytest.mark.parametrize("name", cases)
def test_the_weights_are_those_of_plain_autocast(name):
    for weights in cases.results(name, "fsdp", precision="bf16-mixed"):
        assert_close(weights, train_plainly(build(USES.get(name, plainly))), 1e-6)


def test_later_calls_of_other_kinds_get_float32_values():
    def run(lite):
        model, _ = prepare(lite, build())
        loss = model(TOKENS[0])
        results = [model.size_of_out().detach(), model.blocks[0](torch.ones(8).cumsum(0)).detach()]
        lite.backward(loss)  # its graph still has the rounded values
        with lite.whole_weights(model):
            return [*results, model.out.weight.grad.clone(), model.blocks[0].up.weight.grad.clone()]

    net = build()
    with torch.autocast("cpu", torch.bfloat16):
        loss = net(TOKENS[0])
    loss.backward()
    expected = [net.size_of_out(), net.blocks[0](torch.ones(8).cumsum(0))]
    expected += [net.out.weight.grad, net.blocks[0].up.weight.grad]
    assert_close(on_ranks(run, strategy="fsdp", precision="bf16-mixed")[0], expected, 1e-6)


def only_for_long_rows(block, x):
    return also_for_its_norm(block, x) if x.shape[1] > 2 else plainly(block, x)


def short_then_long(net, call, backward):
    """The first graph has the rounded values, and the last line uses a weight that the forward left gathered."""
    losses = [call(TOKENS[0, :, :2]), call(TOKENS[0]), net.out.weight.square().sum()]
    backward(sum(losses))
    return [loss.detach() for loss in losses]


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_use_that_comes_late_or_in_compiled_code_gets_float32_values(backend):
    def run(lite):
        net = build(only_for_long_rows)
        for block in net.blocks if backend else ():
            block.compile(backend=backend)
        model, _ = prepare(lite, net)
        losses = short_then_long(net, model, lite.backward)
        with lite.whole_weights(model):
            return losses, net.out.weight.grad.clone(), net.blocks[0].up.weight.grad.clone()

    net = build(only_for_long_rows)
    losses = short_then_long(net, torch.autocast("cpu", torch.bfloat16)(net), torch.Tensor.backward)
    expected = losses, net.out.weight.grad, net.blocks[0].up.weight.grad
    assert_close(on_ranks(run, strategy="fsdp", precision="bf16-mixed")[0], expected, 1e-6)


def test_a_pending_backward_keeps_the_rounded_weight_and_gradients_from_before():
    """A convolution saves the weight itself for its backward, where a linear layer saves a view."""

    def gradient(net, model, backward):
        backward(model(torch.ones(2, 3)).float().square().sum())
        backward(model(torch.ones(2, 3)).float().square().sum() + net.weight.square().sum())

    def run(lite):
        torch.manual_seed(0)
        net = nn.Conv1d(2, 2, 2)
        model = lite.setup(net)
        with lite.no_backward_sync(model):
            gradient(net, model, lite.backward)
        with lite.whole_weights(model):
            return net.weight.grad.clone()

    torch.manual_seed(0)
    net = nn.Conv1d(2, 2, 2)
    gradient(net, torch.autocast("cpu", torch.bfloat16)(net), torch.Tensor.backward)
    assert_close(on_ranks(run, strategy="fsdp", precision="bf16-mixed")[0], net.weight.grad, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("use", [plainly, for_its_dtype])
def test_a_block_compiles_into_one_graph_with_half_weights(use):
    def run(lite):
        dtypes = []

        def backend(graph, inputs):
            with torch._C.DisableTorchFunctionSubclass():
                dtypes.append([tensor.dtype for tensor in inputs if tensor.shape == (9, 8)])
            return graph

        net = build(use)
        for block in net.blocks:
            block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        return train(lite, net), dtypes

    for weights, dtypes in on_ranks(run, strategy="fsdp", precision="bf16-mixed"):
        assert_close(weights, train_plainly(build(use)), 1e-6)
        assert dtypes == [[torch.bfloat16]]


def test_linear_layers_travel_in_half_the_bytes_and_train_in_float32():
    def run(lite):
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model, optimizer = lite.setup(net, torch.optim.AdamW(net.parameters()))
        gather = shared_memory._AllGather.__call__
        with mock.patch.object(shared_memory._AllGather, "__call__", autospec=True, side_effect=gather) as gathers:
            lite.backward(model(torch.ones(8)).sum())
        optimizer.step()
        kept = [tensor for weight in model.parameters() for tensor in (weight, *optimizer.state[weight].values())]
        return [call.kwargs["output_tensor"].nbytes for call in gathers.mock_calls], {tensor.dtype for tensor in kept}

    with through_shared_memory():
        assert on_ranks(run, strategy="fsdp", precision="bf16-mixed") == [([72 * 2] * 4, {torch.float32})] * 2


def test_a_float32_use_on_one_rank_is_named():
    def run(lite):
        train(lite, build(without_autocast if lite.global_rank else plainly))

    with pytest.raises(CollectiveError, match=r"(?s)rank 1: .*blocks\.0\.up\.weight in float32"):
        on_ranks(run, strategy="fsdp", precision="bf16-mixed")

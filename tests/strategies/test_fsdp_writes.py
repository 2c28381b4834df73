"""A write to a weight is kept or raises, however it is reached, under FSDP and on the tensor axis."""

import ctypes
import weakref
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lite import CollectiveError, MisconfigurationException
from lite.strategies import MeshStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Block, Net, dataset, sgd
from tests.support import Cases, assert_close, on_ranks

X, Y = dataset()[:4]
PLAN = {"blocks.0.linear": "colwise_gather_output", "blocks.1.linear": "rowwise_split_input"}
STRATEGIES = {
    "fsdp": ("fsdp", 2),
    "tensor": (partial(MeshStrategy, tensor=2, tensor_plan=PLAN), 2),
    "both": (partial(MeshStrategy, shard=2, tensor=2, tensor_plan=PLAN), 4),
}
ALL = ["fsdp", "tensor", pytest.param("both", marks=pytest.mark.slow)]

LIBRARY = torch.library.Library("lite_writes", "DEF")
LIBRARY.define("descend(Tensor gradient, Tensor(a!) weight, Tensor(b!) momentum) -> ()")


@torch.library.impl(LIBRARY, "descend", "CPU")
def _descend(gradient, weight, momentum):
    """As a native kernel, it moves no version counter."""
    momentum.data.mul_(0.9).add_(gradient)
    weight.data.sub_(momentum, alpha=0.05)


class KernelSGD(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            torch.ops.lite_writes.descend(weight.grad, weight, momentum)


def prepare(lite, optimizer=sgd, linear=nn.Linear):
    torch.manual_seed(0)
    net = Net()
    net.stem, net.blocks, net.head = nn.Linear(5, 8), nn.ModuleList([Block(8), Block(8)]), nn.Linear(8, 2)
    net.blocks[0].linear = linear(8, 8)
    return lite.setup(net, optimizer(net))


def steps(lite, model, optimizer, count):
    """Every rank has the same batch."""
    for _ in range(count):
        lite.backward((model(X) - Y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def with_rare_write(write, lite):
    """The write comes once, in the eleventh forward."""
    model, optimizer = prepare(lite)
    steps(lite, model, optimizer, 10)
    layers = [model.stem, *(block.linear for block in model.blocks)]
    handles = [layer.register_forward_pre_hook(lambda layer, _: write(layer)) for layer in layers]
    steps(lite, model, optimizer, 1)
    for handle in handles:
        handle.remove()
    return steps(lite, model, optimizer, 2)


def restart_a_row(layer):
    layer.weight.data[5] = 0.5


def assign_data(layer):
    layer.weight.data = layer.weight.data.flip(0)
    layer.bias.data = torch.ones(8)


@torch.no_grad()
def shrink(layer):
    layer.weight.mul_(0.5)


def run_a_kernel_on_data(layer):
    ones = torch.ones(layer.weight.shape)
    torch.ops.lite_writes.descend(ones, layer.weight.data, ones.clone())


def clear_by_address(layer):
    ctypes.memset(layer.weight.data_ptr(), 0, layer.weight.nbytes - 8)


def change_in_numpy(layer):
    layer.weight.detach().numpy()[4] *= -1


@torch.no_grad()
def clear_a_view(layer):
    layer.weight[5].zero_()


def cases_of(*writes):
    return Cases({write.__name__: partial(with_rare_write, write) for write in writes})


everywhere = cases_of(restart_a_row, assign_data, run_a_kernel_on_data)
under_fsdp = cases_of(shrink, clear_by_address, change_in_numpy, clear_a_view)


@everywhere.add
def an_optimizer_whose_update_is_a_kernel(lite):
    return steps(lite, *prepare(lite, KernelSGD), 3)


@everywhere.add
def an_alias_from_between_forward_and_backward(lite):
    model, optimizer = prepare(lite)
    loss = model(X).sum()
    aliases = [parameter.data for parameter in model.parameters()]
    lite.backward(loss)
    optimizer.step()
    for alias in aliases:
        alias.mul_(0.5)
    return steps(lite, model, optimizer, 1)


@pytest.mark.parametrize("name", everywhere)
@pytest.mark.parametrize("strategy", ALL)
def test_the_write_is_kept(strategy, name):
    for result in everywhere.results(name, *STRATEGIES[strategy]):
        assert_close(result, everywhere.functions[name](Plain()), 1e-5)


@pytest.mark.parametrize("name", under_fsdp)
def test_fsdp_keeps_every_kind_of_write(name):
    assert_close(under_fsdp.results(name, "fsdp"), [under_fsdp.functions[name](Plain())] * 2, 1e-5)


def test_a_write_that_dtensor_would_lose_is_refused():
    with pytest.raises(MisconfigurationException, match=r"wrote to blocks.0.linear.weight.*`.data`"):
        on_ranks(partial(with_rare_write, clear_a_view), strategy=STRATEGIES["tensor"][0]())


@torch.no_grad()
def run_a_kernel(layer):
    ones = torch.ones(layer.weight.shape)
    torch.ops.lite_writes.descend(ones, layer.weight, ones.clone())


def test_a_kernel_that_gets_a_split_weight_itself_raises():
    def run(lite):
        for write in (run_a_kernel, clear_by_address):
            model, _ = prepare(lite)
            model.blocks[0].linear.register_forward_pre_hook(lambda layer, _, write=write: write(layer))
            with pytest.raises(RuntimeError, match=r"data pointer|lite_writes.descend"):
                model(X)

    on_ranks(run, strategy=STRATEGIES["tensor"][0]())


def test_one_ranks_rare_write_to_another_ranks_rows_is_caught():
    def run(lite):
        model, optimizer = prepare(lite)
        steps(lite, model, optimizer, 4)
        handle = model.stem.register_forward_pre_hook(lambda layer, _: restart_a_row(layer))
        if not lite.is_global_zero:
            handle.remove()
        steps(lite, model, optimizer, 1)
        handle.remove()
        steps(lite, model, optimizer, 3)

    with pytest.raises(CollectiveError, match=r"stem.weight, as written in forward"):
        on_ranks(run, strategy="fsdp")


def test_one_ranks_write_before_an_exception_in_whole_weights_is_caught():
    def run(lite):
        model, optimizer = prepare(lite)
        with pytest.raises(KeyError), lite.whole_weights(model):
            if lite.is_global_zero:
                restart_a_row(model.stem)
            raise KeyError
        steps(lite, model, optimizer, 1)

    with pytest.raises(CollectiveError, match=r"stem.weight.*`whole_weights` that raised"):
        on_ranks(run, strategy="fsdp")


class Reads(TorchDispatchMode):
    """Finds the operations on floats for which a host would wait for its GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags and args[0].is_floating_point():
            self.found.append(func)
        return func(*args, **(kwargs or {}))


checks = Cases()


@checks.add
def a_write_to_memory_that_the_weight_has_left_raises(lite):
    model, _ = prepare(lite)
    with lite.whole_weights(model):
        state = model.state_dict()
    state["stem.weight"].data_ptr()  # as a save does
    model(X)
    state["stem.weight"][0] = 0
    with pytest.raises(MisconfigurationException, match=r"taken from stem.weight.*did not reach the model"):
        model(X)


def view_from_before_setup(lite):
    net = Net()
    view = net.stem.weight.data
    return lite.setup(net), view


def view_from_whole_weights(lite):
    model, _ = prepare(lite)
    with lite.whole_weights(model):
        return model, model.stem.weight.data


def array_from_whole_weights(lite):
    model, view = view_from_whole_weights(lite)
    array = view.numpy()
    model(X)
    return model, array


def view_from_between_forward_and_backward(lite):
    model, _ = prepare(lite)
    loss = model(X).sum()
    with torch.no_grad():
        view = model.stem.weight[0].detach()
    lite.backward(loss)
    return model, view


@checks.add
def a_write_to_a_stale_view_raises_though_the_script_drops_it(lite):
    takers = view_from_before_setup, view_from_whole_weights, array_from_whole_weights
    for take in (*takers, view_from_between_forward_and_backward):
        for use in (lambda model: model(X), lite.full_state_dict):
            model, view = take(lite)
            view *= -1
            del view
            with pytest.raises(MisconfigurationException, match=r"taken from stem.weight.*did not reach the model"):
                use(model)


@checks.add
def memory_that_the_script_has_let_go_of_is_freed(lite):
    model, view = view_from_whole_weights(lite)
    memory = weakref.ref(view.untyped_storage())
    del view
    model(X)
    assert memory() is None


@checks.add
def parameters_that_are_tied_through_their_data_are_refused(lite):
    net = Net()
    net.blocks[1].linear.weight.data = net.blocks[0].linear.weight.data
    with pytest.raises(MisconfigurationException, match="same memory"):
        lite.setup(net)
    lite.setup(net.requires_grad_(False))


@checks.add
def a_native_function_gets_no_pointer_to_a_shard(lite):
    model, _ = prepare(lite)
    for tensor in (model.stem.weight, model.stem.weight.data.view(-1)):
        with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError, match="data pointer"):
            tensor.untyped_storage().data_ptr()


@checks.add
def a_steady_step_reads_no_value(lite):
    class Reading(nn.Linear):
        """As compiled code does, it asks for the weight's address in every pass."""

        def forward(self, x):
            self.weight.data.data_ptr()
            return super().forward(x)

    model, optimizer = prepare(lite, linear=Reading)
    steps(lite, model, optimizer, 10)
    with Reads() as reads:
        lite.backward(model(X).sum())
    assert not reads.found


@checks.add
def a_steady_step_of_lora_reads_no_value(lite):
    torch.manual_seed(0)
    model = get_peft_model(Net(), LoraConfig(r=2, target_modules=["linear", "head"]))
    model, optimizer = lite.setup(model, sgd(model))
    steps(lite, model, optimizer, 9)
    with Reads() as reads:
        lite.backward(model(X).sum())
        optimizer.step()
    assert not reads.found


@pytest.mark.parametrize("name", checks)
def test_under_fsdp(name):
    checks.results(name, "fsdp")

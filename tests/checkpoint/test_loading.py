"""Every way to load runs the model's own loading code, and gives plain PyTorch's result."""

import copy
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations
from torchmetrics import CatMetric, SumMetric

from lite import LightningLite, MisconfigurationException
from tests.conformance.scenarios import Net, prepare, sgd
from tests.support import Cases, assert_close, on_ranks

STRATEGIES = {"single_device": 1} | dict.fromkeys(["ddp", "ddp_sharded", "fsdp"], 2)
STRATEGIES |= dict.fromkeys(["deepspeed_stage_2", "deepspeed_stage_3"], 2)
cases = Cases()


def as_model(weights):
    """A module that saves these weights, in either form."""
    module = nn.Linear(1, 1)
    module.state_dict = lambda: copy.copy(weights)
    return module


@contextmanager
def shared_folder(lite):
    with tempfile.TemporaryDirectory() as own:
        yield Path(lite.broadcast(own))
        lite.barrier()


def every_way(lite, weights, folder):
    """Functions that load `weights` into a model."""
    lite.save(weights, folder / "raw")
    lite.save({"model": as_model(weights)}, folder / "step-000000001.ckpt")
    lite.save({"model": as_model(weights)}, folder / "sharded", sharded=True)
    return [
        lambda model: model.load_state_dict(copy.deepcopy(weights)),
        lambda model: lite.load_raw(folder / "raw", model),
        lambda model: lite.load(folder / "sharded", {"model": model}),
        lambda model: lite.autosave(folder, {"model": model}, every=10),
    ]


def after_a_step(lite, model, optimizer):
    """An engine's own copy of the weights would undo a load at the next step."""
    loss = model(torch.ones(2, 5)).square().mean()
    if lite is None:
        loss.backward()
    else:
        lite.backward(loss, model=model)
    optimizer.step()
    optimizer.zero_grad()
    return model.state_dict() if lite is None else lite.full_state_dict(model)


def compare(lite, make, weights, observe=lambda model: None):
    torch.manual_seed(0)
    plain = make()
    plain.load_state_dict(copy.deepcopy(weights))
    observed = observe(plain)
    expected = after_a_step(None, plain, sgd(plain))
    with shared_folder(lite) as folder:
        for load in every_way(lite, weights, folder):
            model, optimizer = prepare(lite, model=make)
            load(model)
            assert_close(observe(model), observed, 1e-6)
            assert_close(after_a_step(lite, model, optimizer), expected, 1e-5)


def other_weights(make=Net):
    torch.manual_seed(1)
    return make().state_dict()


def renamed(weights, old, new):
    return {key.replace(old, new): value for key, value in weights.items()}


class Renaming(Net):
    def _load_from_state_dict(self, state, prefix, *arguments):
        for key in [key for key in state if key.startswith(f"{prefix}old.")]:
            state[key.replace("old.", "head.")] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *arguments)


@cases.add
def renaming_in_the_layer(lite):
    compare(lite, Renaming, renamed(other_weights(), "head.", "old."))


@cases.add
def renaming_above_wrapped_layers(lite):
    def make():
        model = Renaming()
        model.head = checkpoint_wrapper(model.head)
        return model

    compare(lite, make, renamed(other_weights(), "head.", "old."))


@cases.add
def a_hook_that_transposes_what_was_saved(lite):
    def transpose(layer, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T

    def make():
        model = Net()
        model.stem.register_load_state_dict_pre_hook(transpose)
        return model

    weights = other_weights()
    weights["stem.kernel"] = weights.pop("stem.weight").T.contiguous()
    compare(lite, make, weights)


@cases.add
def hooks_that_read_and_write_weights(lite):
    def pad_with_own_rows(layer, state, prefix, *_):
        state[f"{prefix}weight"] = torch.cat([state[f"{prefix}weight"], layer.weight.detach()[4:]])

    def rescale(model, keys):
        model.head.weight.data.mul_(0.5)
        model.norm = model.blocks[0].linear.weight.norm().item()

    def make():
        model = Net()
        model.stem.register_load_state_dict_pre_hook(pad_with_own_rows)
        model.register_load_state_dict_post_hook(rescale)
        return model

    weights = other_weights()
    weights["stem.weight"] = weights["stem.weight"][:4].clone()
    compare(lite, make, weights, lambda model: model.norm)


@cases.add
def an_overridden_load_with_a_scratch_tensor(lite):
    class Overriding(Net):
        def load_state_dict(self, state, strict=True):
            scratch = torch.empty(7)
            for block, value in zip(self.blocks, state["biases"], strict=True):
                block.linear.bias.data.copy_(scratch.fill_(value))

    compare(lite, Overriding, {"biases": torch.tensor([1.0, 2.0])})


@cases.add
def an_old_weight_norm_checkpoint(lite):
    def make(normalize=parametrizations.weight_norm):
        model = Net()
        normalize(model.stem)
        return model

    with pytest.warns(FutureWarning):
        weights = other_weights(lambda: make(nn.utils.weight_norm))
    compare(lite, make, weights)


class Counting(Net):
    """It has extra state, and a hook that counts the loads."""

    def __init__(self):
        super().__init__()
        self.extra = {"seen": torch.zeros(2)}
        self.loads = []
        self.register_load_state_dict_post_hook(lambda model, keys: model.loads.append(1))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra["seen"].copy_(extra["seen"])


@cases.add
def extra_state_and_hooks_that_run_once(lite):
    weights = other_weights(Counting) | {"_extra_state": {"seen": torch.ones(2)}}
    compare(lite, Counting, weights, lambda model: (model.extra, model.loads))


@cases.add
def hooks_that_rename_in_both_directions(lite):
    def hide(model, state, prefix, metadata):
        state[f"{prefix}old.weight"] = state.pop(f"{prefix}head.weight")

    def make():
        model = Renaming()
        model.register_state_dict_post_hook(hide)
        return model

    compare(lite, make, other_weights(make))


@cases.add
def tied_weights_stay_tied(lite):
    def make():
        model = Net()
        model.blocks[1].linear.weight = model.blocks[0].linear.weight
        return model

    compare(lite, make, other_weights(make))
    model, _ = prepare(lite, model=make)
    states = [lite.full_state_dict(model)]
    with shared_folder(lite) as folder:
        for sharded in (False, True):
            for blocking in (False, True):
                lite.save({"model": model}, folder / f"{sharded}-{blocking}", sharded=sharded, blocking=blocking)
                states.append(lite.load(folder / f"{sharded}-{blocking}")["model"])
        states.append(torch.load(folder / "False-True")["model"])
    for state in states:
        assert state["blocks.0.linear.weight"].data_ptr() == state["blocks.1.linear.weight"].data_ptr()
        assert state["blocks.0.linear.bias"].data_ptr() != state["blocks.1.linear.bias"].data_ptr()


@cases.add
def a_hook_that_assigns_what_was_saved(lite):
    class Assigning(Net):
        def _load_from_state_dict(self, state, prefix, *arguments):
            self.table = state.pop(f"{prefix}table")
            self.frozen = nn.Parameter(state.pop(f"{prefix}frozen"), requires_grad=False).data
            super()._load_from_state_dict(state, prefix, *arguments)

    weights = other_weights() | {"table": torch.arange(3.0), "frozen": torch.arange(4.0)}
    compare(lite, Assigning, weights, lambda model: (model.table, model.frozen))


@cases.add
def a_failure_on_one_rank_changes_nothing(lite):
    def spoil(model, keys):
        model.head.weight.data.add_(1)
        model.added = True
        if lite.global_rank == lite.world_size - 1:
            raise ValueError("not these weights")

    first, first_optimizer = prepare(lite)
    model, optimizer = prepare(lite, model=Counting)
    model.register_load_state_dict_post_hook(spoil)
    weights = other_weights(Counting) | {"_extra_state": {"seen": torch.ones(2)}}
    with shared_folder(lite) as folder:
        lite.save(
            {"first": as_model(other_weights()), "model": as_model(weights), "step": 1}, folder / "c", sharded=True
        )
        state = {"first": first, "model": model, "step": 0}
        with pytest.raises(MisconfigurationException, match=r"not these weights\. Nothing was loaded"):
            lite.load(folder / "c", state)
    assert (state["step"], model.loads, model.extra["seen"].tolist(), hasattr(model, "added")) == (0, [], [0, 0], False)
    torch.manual_seed(0)
    plain = Counting()
    expected = after_a_step(None, plain, sgd(plain))
    assert_close(after_a_step(lite, model, optimizer), expected, 1e-5)
    del expected["_extra_state"]
    assert_close(after_a_step(lite, first, first_optimizer), expected, 1e-5)


@cases.add
def a_part_of_the_model(lite):
    model, optimizer = prepare(lite)
    torch.manual_seed(0)
    plain = Net()
    weights = other_weights(lambda: nn.Linear(7, 2))
    plain.head.load_state_dict(weights)
    with shared_folder(lite) as folder:
        lite.save(weights, folder / "head")
        lite.load_raw(folder / "head", model.head)
    assert_close(after_a_step(lite, model, optimizer), after_a_step(None, plain, sgd(plain)), 1e-5)


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_loading_as_in_plain_pytorch(strategy, name):
    assert cases.results(name, strategy, STRATEGIES[strategy]) == [None] * STRATEGIES[strategy]


def peak_memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")
@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_a_renaming_root_does_not_make_a_rank_read_the_whole_model(tmp_path, strategy):
    class Large(Renaming):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(*(nn.Linear(512, 1024) for _ in range(24)))

    def run(lite):
        model = lite.setup(Large())
        lite.save({"model": model}, tmp_path / "c", sharded=True)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_memory()
        lite.load(tmp_path / "c", {"model": model})
        return peak_memory() - before

    assert max(on_ranks(run, strategy=strategy)) < 24 * 512 * 1024 * 4 / 3


def test_what_a_hook_cannot_do_to_a_sharded_weight(capfd):
    def resize(layer, state, prefix, *_):
        layer.weight = nn.Parameter(state[f"{prefix}weight"].clone())

    def keep_transposed(layer, keys):
        layer.transposed = layer.weight.detach().T

    def run(lite):
        model, _ = prepare(lite)
        before = lite.full_state_dict(model)
        weights = other_weights()
        with model.head.register_load_state_dict_pre_hook(resize):
            with pytest.raises(MisconfigurationException, match=r"resizes head.weight.*before `setup`"):
                model.load_state_dict(weights | {"head.weight": torch.ones(3, 7)})
            assert_close(lite.full_state_dict(model), before)
            model.load_state_dict(weights)
        refused = pytest.raises(MisconfigurationException, match=r"makes `transposed` an alias of head.weight")
        with model.head.register_load_state_dict_post_hook(keep_transposed), refused:
            model.load_state_dict(before)
        assert_close(lite.full_state_dict(model), weights)
        kept = []
        model.register_load_state_dict_post_hook(lambda model, keys: kept.append(model.stem.weight.detach()))
        model.load_state_dict(before)
        assert_close(kept, [before["stem.weight"]])

    on_ranks(run, strategy="fsdp")
    notes = capfd.readouterr().err
    assert notes.count("will not follow the training") == notes.count("kept stem.weight") == 1


def test_layers_that_take_their_shape_from_the_state():
    def make():
        layers = {"lazy": nn.LazyLinear(2), "observer": PerChannelMinMaxObserver(), "sum": SumMetric()}
        model = nn.ModuleDict(layers | {"all": CatMetric(), "last": nn.Linear(1, 1)})
        for name in ("sum", "all"):
            model[name].persistent(True)
        return model

    source = make()
    for name in ("lazy", "observer", "sum", "all"):
        source[name](torch.ones(4, 3))
    model = LightningLite("cpu").setup(make())
    with pytest.raises(RuntimeError, match=r"last.weight has shape \(2,\) where \(1, 1\) is needed"):
        model.load_state_dict(source.state_dict() | {"last.weight": torch.ones(2)})
    assert model["lazy"].has_uninitialized_params()
    assert (model["observer"].min_val.shape, model["sum"].sum_value, model["all"].value) == ((0,), 0, [])
    model.load_state_dict(source.state_dict())
    assert_close(model.state_dict(), source.state_dict())


def test_a_layer_learns_the_version_that_was_saved(tmp_path):
    class Versioned(nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *arguments):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *arguments)

    lite = LightningLite("cpu")
    layer = Versioned(1, 1)
    model = lite.setup(nn.Sequential(torch.compile(layer)))
    lite.save({"model": model}, tmp_path / "c", filter={"model": lambda name, value: True})
    lite.load(tmp_path / "c", {"model": model})
    assert layer.loaded_version == 3
    model.load_state_dict(dict(model.state_dict()))
    assert layer.loaded_version is None


def test_a_load_that_is_not_strict_says_once_what_it_left_out(tmp_path, capfd):
    lite = LightningLite("cpu")
    model = lite.setup(Net())
    lite.save({"model": {"head.bias": torch.ones(2), "other": 1}}, tmp_path / "c")
    for _ in range(2):
        model.load_state_dict(other_weights(), strict=False)
        model.load_state_dict({"head.bias": torch.ones(2)}, strict=False)
        lite.load(tmp_path / "c", {"model": model, "step": 0}, strict=False)
    from_wrapper, from_load = capfd.readouterr().err.splitlines()
    assert "found no value for stem.weight, stem.bias, blocks.0.linear.weight and 4 more" in from_wrapper
    assert "no value for state['step']" in from_load and "did not use the saved other in state['model']" in from_load

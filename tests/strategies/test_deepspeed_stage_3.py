"""Partitioned weights: several models, models without an optimizer, and `init_module`."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import LightningLite, MisconfigurationException
from lite.strategies import DeepSpeedStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import SCENARIOS, Net, adamw, loader, prepare
from tests.strategies.test_deepspeed import assert_like_plain, one_step, two_steps
from tests.support import assert_close, on_ranks

STAGE_3 = "deepspeed_stage_3"


def nothing_kept():
    """By default the engine keeps small parameters whole, which in these tests is all of them."""
    return DeepSpeedStrategy(stage=3, param_persistence_threshold=0, max_reuse_distance=0, prefetch_bucket_size=60)


def test_two_models_from_one_seed_end_equal():
    def run(lite):
        pairs = [prepare(lite, model=lambda: nn.Linear(5, 2)) for _ in range(2)]
        batches = list(loader(lite, 24))
        for model, optimizer in pairs:
            for step, (x, y) in enumerate(batches):
                loss = F.mse_loss(model(x), y)
                if step == 0:
                    assert all(weight.numel() == 0 for weight in model.state_dict().values())
                    with pytest.raises(MisconfigurationException, match="please provide the model used to perform"):
                        lite.backward(loss)
                lite.backward(loss, model=model)
                if lite.is_global_zero:  # alone, so this would hang if it communicated
                    assert model.state_dict()["weight"].shape == (2, 5)
                optimizer.step()
                optimizer.zero_grad()
        assert_close(pairs[0][0].state_dict(), pairs[1][0].state_dict())
        assert_close(pairs[0][0].state_dict(), lite.full_state_dict(pairs[1][0]))
        return lite.all_gather(torch.tensor(lite.global_rank)).tolist(), lite.broadcast(lite.is_global_zero)

    assert on_ranks(run, strategy=STAGE_3) == [([0, 1], True)] * 2


@pytest.mark.parametrize("name", ["gan", "method_other_than_forward", "frozen_and_shared_parameters"])
def test_weights_that_are_released_after_each_use(name):
    assert_like_plain(SCENARIOS[name], nothing_kept())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_graph_of_a_forward_holds_no_gathered_weights(precision):
    def run(lite):
        net = nn.Sequential(*(nn.Linear(50, 50) for _ in range(4)))
        model, _ = lite.setup(net, adamw(net))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda it: it):
            loss = model(torch.ones(3, 50)).sum()
        largest = max(tensor.numel() for tensor in saved if not isinstance(tensor, nn.Parameter))
        kept = [name for name, weight in net.named_parameters() if weight._lite_managed.values is not None]
        lite.backward(loss)
        return largest, kept

    assert on_ranks(run, strategy=nothing_kept(), precision=precision) == [(3 * 50, [])] * 2


def test_other_weights_keep_torchs_own_linear():
    def run(lite):
        prepare(lite)
        return gradient()

    def gradient():
        x = torch.tensor([[1 + 2j, 3j]], requires_grad=True)
        F.linear(x, torch.tensor([[2j, 1 - 1j]])).abs().sum().backward()
        return x.grad

    assert torch.equal(LightningLite("cpu", STAGE_3).launch(run), gradient())


@pytest.mark.parametrize("replaces", [True, False])
def test_the_config_decides_whether_linear_is_replaced(replaces):
    def run(lite):
        prepare(lite)
        return F.linear is not linear

    linear = F.linear
    strategy = DeepSpeedStrategy(stage=3, config={"zero_optimization": {"memory_efficient_linear": replaces}})
    assert LightningLite("cpu", strategy).launch(run) == replaces


class Branching(Net):
    """Each call takes other layers, or the same layers and other weights."""

    def forward(self, x, route, borrowed):
        x = self.stem(x)
        for index in route:
            x = self.blocks[index](x)
        if borrowed is not None:
            x = x @ self.blocks[borrowed].linear.weight
        return self.head(x).square().mean()

    def penalty(self, index):
        return self.blocks[index].linear.weight.square().mean()

    def merge(self):
        self.blocks[0].linear.weight.data += self.blocks[1].linear.weight / 10


@pytest.mark.parametrize("options", [{}, {"max_reuse_distance": 0, "prefetch_bucket_size": 60}], ids=str)
def test_calls_that_depart_from_the_engines_trace(options):
    def run(lite):
        choices = random.Random(0)
        model, optimizer = prepare(lite, model=Branching)
        x = torch.ones(2, 5)
        losses = []
        for _ in range(25):
            path = choices.choice([(), (0,), (0, 1), (1, 0)]), choices.choice([None, None, 0, 1])
            trains = choices.random() < 0.5
            for _ in range(choices.choice([1, 3])):  # the engine has a trace from the third call on
                with torch.set_grad_enabled(trains):
                    losses.append(model(x, *path) if choices.random() < 0.9 else model.penalty(choices.randrange(2)))
                if trains:
                    lite.backward(losses[-1])
                    optimizer.step()
                    optimizer.zero_grad()
            if choices.random() < 0.3:
                model.merge()
        return torch.stack(losses).detach(), lite.full_state_dict(model)

    strategy = DeepSpeedStrategy(stage=3, param_persistence_threshold=10, ignore_unused_parameters=True, **options)
    assert_like_plain(run, strategy)


def test_lora_gives_the_same_output_after_a_merge_and_is_not_held_whole_from_then_on():
    peft = pytest.importorskip("peft")

    def run(lite):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False)
        model = lite.setup(peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), config))
        first, last = model.base_model.model
        weight = last.base_layer.weight
        absent = []
        first.register_forward_hook(lambda *_: absent.append(hasattr(weight, "lite_placeholder")))
        x = torch.ones(8)
        with torch.no_grad():
            outputs = [model(x)]
            model.merge_adapter()
            outputs += [model(x), model(x)]
            model.unmerge_adapter()
            with model.disable_adapter():
                outputs.append(model(x))
            outputs.append(model(x))
        assert isinstance(lite, Plain) or all(absent)
        return outputs

    options = {"param_persistence_threshold": 0, "max_reuse_distance": 0, "prefetch_bucket_size": 0}
    assert_like_plain(run, DeepSpeedStrategy(stage=3, **options))


def test_a_leaf_module_trains_unless_none_of_its_inputs_needs_a_gradient():
    def strategy(leaf):
        zero = {"stage": 3, "reduce_bucket_size": 10}
        return DeepSpeedStrategy(config={"zero_optimization": zero | {"leaf_module": {"name_suffixes": [leaf]}}})

    def run(lite):
        return two_steps(lite, *prepare(lite))

    assert_like_plain(run, strategy("blocks.0"))
    with pytest.raises(MisconfigurationException, match="no input of the leaf module stem"):
        on_ranks(run, strategy=strategy("stem"))


def test_inference_first_and_an_optimizer_later():
    def run(lite):
        torch.manual_seed(0)
        model = lite.setup_module(Net())
        optimizer = adamw(model)  # it sorts the parameters by their shapes
        with torch.no_grad():
            outputs = [model.stem(torch.ones(5)), *(model(torch.ones(5)) for _ in range(3))]
        return outputs, two_steps(lite, model, lite.setup_optimizers(optimizer))

    assert_like_plain(run, nothing_kept())


@pytest.mark.parametrize("strategy", ["deepspeed", nothing_kept()], ids=["stage 2", "stage 3"])
def test_a_loss_through_a_frozen_model_needs_no_model_argument(strategy):
    def run(lite):
        student, optimizer = prepare(lite)
        judge = lite.setup(Net(2, 1).requires_grad_(False))
        judge.load_state_dict(Net(2, 1).state_dict())
        for x, _ in loader(lite, 24):
            lite.backward(judge(student(x)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(student), lite.full_state_dict(judge)

    assert_like_plain(run, strategy)


def test_placeholders_are_never_passed_off_as_weights(tmp_path):
    def run(lite):
        for model in (lite.setup(Net()), prepare(lite)[0]):
            with pytest.raises(MisconfigurationException, match="full_state_dict"):
                lite.save(model.state_dict(), tmp_path / "c")
            for duplicate in (copy.deepcopy, pickle.dumps):
                with pytest.raises(MisconfigurationException, match="full_state_dict"):
                    duplicate(model)

    LightningLite("cpu", STAGE_3).launch(run)


class HandInitialized(Net):
    """Writes to its layers' weights in the ways that `zero.Init` loses."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.blocks.extend(copy.deepcopy(self.blocks[0]) for _ in range(2))
        self.blocks[1].linear.weight = self.blocks[0].linear.weight
        self.register_buffer("shift", torch.rand(2))
        nn.init.xavier_uniform_(self.stem.weight)
        self.head.weight.data.normal_(0, 0.1)
        self.apply(lambda layer: nn.init.zeros_(layer.bias) if isinstance(layer, nn.Linear) else None)
        with torch.no_grad():
            self.blocks[2].linear.weight[0] = self.blocks[3].linear.weight[1]

    def forward(self, x):
        return super().forward(x) * self.scale + self.shift


@pytest.mark.parametrize("strategy", ["deepspeed", nothing_kept(), "deepspeed_stage_3_offload"], ids=["2", "3", "cpu"])
def test_init_module_builds_the_same_model(strategy):
    def run(lite):
        torch.manual_seed(getattr(lite, "global_rank", 0))
        with getattr(lite, "init_module", torch.enable_grad)():
            net = HandInitialized()
        model, optimizer = lite.setup(net, adamw(net))
        for x, y in loader(lite, 24):
            lite.backward(model.loss(x, y))
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(model)

    assert_like_plain(run, strategy, devices=3)


@pytest.mark.parametrize("strategy", ["deepspeed", STAGE_3])
def test_a_dropped_model_that_keeps_an_output_does_not_count_and_its_engine_is_freed(strategy):
    def run(lite):
        model, optimizer = prepare(lite)
        model.kept = model(torch.ones(5))
        module = weakref.ref(model.module)
        master = weakref.ref(model._lite_handle.shards[0].master)
        del model, optimizer
        model, _ = prepare(lite)
        lite.backward(model(torch.ones(5)).sum())
        gc.collect()
        assert master() is None
        assert module() is None or strategy == STAGE_3  # whose graph refers to the layers

    LightningLite("cpu", strategy).launch(run)


@pytest.mark.parametrize("strategy", ["deepspeed", STAGE_3])
def test_nothing_outlives_its_model_or_its_job(strategy):
    def run(lite):
        model, optimizer = prepare(lite)
        one_step(lite, model, optimizer)
        parameter = weakref.ref(model.head.weight)
        del model, optimizer
        gc.collect()
        assert parameter() is None
        return two_steps(lite, *prepare(lite))

    linear, expected = F.linear, two_steps(Plain(), *prepare(Plain()))
    for _ in range(2):
        assert_close(LightningLite("cpu", strategy).launch(run), expected, 1e-6)
    assert F.linear is linear
    model, optimizer = LightningLite("cpu", strategy).launch(prepare)
    with pytest.raises(MisconfigurationException, match="ended with its job"):
        one_step(Plain(), model, optimizer)

"""What a script does to weights, gradients and optimizers outside the forward: it is kept, or it is refused."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.collectives.watchdog import CLOCK_SCALE
from lite.strategies import DeepSpeedStrategy
from lite.strategies.deepspeed.parameters import managed_of
from tests.conformance.scenarios import Net, adamw, dataset, prepare, sgd
from tests.support import Cases, assert_close, on_ranks

INPUTS, TARGETS = dataset(4).tensors


def stage_3():
    """The matrices are above the persistence threshold, and the biases below it."""
    return DeepSpeedStrategy(stage=3, param_persistence_threshold=10, max_reuse_distance=0, sub_group_size=20)


def stage_3_offload():
    return DeepSpeedStrategy(stage=3, param_persistence_threshold=10, offload_optimizer=True, offload_parameters=True)


def backward(lite, model, extra=0.0):
    own = slice(lite.global_rank, None, lite.world_size)
    lite.backward(F.mse_loss(model(INPUTS[own]), TARGETS[own]) + extra, model=model)


def step(lite, model, optimizer):
    backward(lite, model)
    optimizer.step()
    optimizer.zero_grad()


def trained(lite, make_optimizer=sgd, model=None):
    model, optimizer = prepare(lite, make_optimizer, model)
    step(lite, model, optimizer)
    return model, optimizer


def finish(lite, model, optimizer):
    step(lite, model, optimizer)
    return lite.full_state_dict(model)


def on_one_device(function, precision=32):
    return LightningLite("cpu", "single_device", precision=precision).launch(function)


kept = Cases()


@kept.add
def writes_of_every_kind_with_gradients_pending(lite):
    model, optimizer = trained(lite)
    backward(lite, model)
    with pytest.raises(KeyError), lite.whole_weights(model), torch.no_grad():
        model.stem.weight.clamp_(-0.1, 0.1)
        model.stem.bias.data.mul_(3)
        model.head.weight.data = model.head.weight.data.flip(0) * 2
        model.blocks[0].load_state_dict(model.blocks[1].state_dict())
        raise KeyError
    optimizer.step()
    optimizer.zero_grad()
    return finish(lite, model, optimizer)


@kept.add
def rank_zero_alone_copies_computes_and_writes(lite):
    model, optimizer = trained(lite)
    with lite.whole_weights(model):
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        if lite.is_global_zero:
            file = io.BytesIO()
            torch.save([model.module, model.state_dict(keep_vars=True)], file)
            assert b"deepspeed" not in file.getvalue()
            copies = [copy.deepcopy(model), copy.deepcopy(model.module)]
            expected = model(INPUTS)
            nn.init.ones_(model.head.weight)
    weights = finish(lite, model, optimizer)
    if lite.is_global_zero:
        for duplicate in copies:
            assert_close(duplicate(INPUTS.to(model.dtype)).float(), expected)
    return weights


@kept.add
def a_penalty_and_a_step_inside(lite):
    model, optimizer = trained(lite)
    with lite.whole_weights(model):
        penalty = sum(parameter.square().sum() for parameter in model.parameters()) / 10
    backward(lite, model, penalty)
    with lite.whole_weights(model):
        backward(lite, model)
        optimizer.step()
        optimizer.zero_grad()
        model.head.weight.data.mul_(0.5)
    return finish(lite, model, optimizer)


@kept.add
def a_resize_and_then_a_new_optimizer(lite):
    model, _ = trained(lite)
    with lite.whole_weights(model):
        model.stem.weight.data = model.stem.weight.data.repeat(1, 2)
        torch.manual_seed(1)
        model.stem = nn.Sequential(nn.Linear(5, 10, dtype=model.dtype), model.stem)
    return finish(lite, model, lite.setup_optimizers(sgd(model)))


@kept.add
def changes_and_loads_before_setup(lite):
    torch.manual_seed(0)
    with lite.init_module():
        net = Net()
    assert sum(parameter.numel() for parameter in net.parameters()) == 170
    with lite.whole_weights(net):
        net.head = copy.deepcopy(net.head)
        net.head.weight.data.mul_(2)
    net.stem.load_state_dict(nn.Linear(5, 7).state_dict())
    return finish(lite, *lite.setup(net, sgd(net)))


@kept.add
def a_layer_loads_through_its_own_hooks(lite):
    def rename(layer, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")

    model, optimizer = trained(lite)
    with torch.no_grad():
        model(INPUTS)  # this leaves weights on their way for a backward
    model.stem.register_load_state_dict_pre_hook(rename)
    model.stem.load_state_dict({"kernel": torch.ones(7, 5) / 8, "bias": torch.zeros(7)})
    return finish(lite, model, optimizer)


@kept.add
def an_evaluation_in_inference_mode(lite):
    model, optimizer = trained(lite)
    with torch.inference_mode():
        model(INPUTS)
        with lite.whole_weights(model):
            model(INPUTS)
    step(lite, model, optimizer)
    return finish(lite, model, optimizer)


class Constrained(Net):
    def forward(self, x):
        self.stem.weight.data = torch.renorm(self.stem.weight.data, 2, 0, 0.3)
        return super().forward(x)

    def merge(self):
        self.head.weight.data += self.blocks[0].linear.weight[:2]


@kept.add
def writes_in_the_models_own_methods(lite):
    model, optimizer = trained(lite, model=Constrained)
    model.merge()
    return finish(lite, model, optimizer)


@kept.add
def averaged_weights_are_swapped_in_and_out_through_data(lite):
    model, optimizer = trained(lite)
    with lite.whole_weights(model):
        former = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data / 2
    swapped = lite.full_state_dict(model)
    with lite.whole_weights(model):
        for parameter, values in zip(model.parameters(), former, strict=True):
            parameter.data = values
    return swapped, finish(lite, model, optimizer)


_operators = torch.library.Library("lite_deepspeed_test", "DEF")
_operators.define("shrink(Tensor(a!) values) -> ()")
_operators.impl("shrink", lambda values: [values.data.mul_(0.75), None][1], "CPU")

#: None of these but the last moves the weight's version counter.
WRITES = [
    lambda weight: weight.data.copy_(weight.data.flip(0)),  # the sum stays the same
    lambda weight: weight.detach().float().numpy().__imul__(0.9),
    torch.ops.lite_deepspeed_test.shrink,
    lambda weight: weight.detach()[-1].neg_(),
]


@kept.add
def writes_in_a_forward_however_they_are_reached(lite):
    model, optimizer = trained(lite)

    @torch.no_grad()
    def hook(write, layer, inputs):
        write(layer.weight)

    for write in WRITES:
        with model.stem.register_forward_pre_hook(partial(hook, write)):
            step(lite, model, optimizer)
            with torch.no_grad():
                model(INPUTS)
    return finish(lite, model, optimizer)


def train_through_views(lite, model, optimizer, views):
    """Each view follows the training, and what is written to it is trained on."""
    seen = []
    for write in WRITES:
        backward(lite, model)
        for view in views:
            write(view)
        optimizer.step()
        optimizer.zero_grad()
        seen.append([view.clone() for view in views])
        write(views[0])
    return seen, lite.full_state_dict(model), finish(lite, model, optimizer)


@kept.add
def views_from_whole_weights(lite):
    model, optimizer = trained(lite)
    with lite.whole_weights(model):
        views = [model.stem.weight.data, model.stem.bias.detach(), model.state_dict()["head.weight"][:, 1:]]
    return train_through_views(lite, model, optimizer, views)


@kept.add
def a_view_from_a_forward(lite):
    model, optimizer = trained(lite)
    views = []
    with model.head.register_forward_pre_hook(lambda layer, _: views.append(layer.weight.data)):
        step(lite, model, optimizer)
    return train_through_views(lite, model, optimizer, views)


@kept.add
def views_from_before_setup(lite):
    torch.manual_seed(0)
    net = Net().to(lite.strategy.job.precision.weight_dtype)
    views = [net.stem.weight.data, net.head.bias.data]
    return train_through_views(lite, *lite.setup(net, sgd(net)), views)


@kept.add
def a_view_that_outlives_other_layers_in_init_module(lite):
    torch.manual_seed(0)
    with lite.init_module():
        stem = nn.Linear(5, 7)
        view = stem.weight.data
        net = Net()
        view.mul_(2)
        del view
        net.stem = stem
    return finish(lite, *lite.setup(net, sgd(net)))


@kept.add
def a_view_that_rank_zero_alone_keeps(lite):
    model, optimizer = trained(lite)
    with lite.whole_weights(model):
        state = model.state_dict() if lite.is_global_zero else {}
    weights = finish(lite, model, optimizer)
    assert_close(state, {name: weights[name] for name in state})
    return weights


@kept.add
def the_originals_zero_grad(lite):
    model, optimizer = prepare(lite)
    for clear in (model.module.zero_grad, partial(optimizer.optimizer.zero_grad, set_to_none=False)):
        backward(lite, model)
        clear()
    return finish(lite, model, optimizer)


@kept.add
def every_way_to_clear_the_gradients(lite):
    model, optimizer = prepare(lite)

    def assign_none():
        for parameter in model.parameters():
            parameter.grad = None

    def zero_by_hand():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    own = slice(lite.global_rank, None, lite.world_size)
    clears = model.zero_grad, model.module.zero_grad, partial(model.zero_grad, set_to_none=False), optimizer.zero_grad
    for clear in (*clears, assign_none, zero_by_hand):
        loss = F.mse_loss(model(INPUTS[own]), TARGETS[own])
        clear()
        lite.backward(loss)
        optimizer.step()
        clear()
        backward(lite, model)
        optimizer.step()
    return lite.full_state_dict(model)


class Counting(torch.optim.Optimizer):
    """Counts its steps in the groups and on itself, and swaps views of the weights as schedule-free ones do."""

    def __init__(self, model):
        groups = [{"params": [*model.stem.parameters()]}, {"params": [*model.blocks.parameters(), model.head.weight]}]
        super().__init__([*groups, {"params": [model.head.bias.requires_grad_(False)]}], {"lr": 0.1, "count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.state[parameter].setdefault("first", parameter.clone())
                    parameter -= group["lr"] / (group["count"] + self.count) * parameter.grad

    @torch.no_grad()
    def eval(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.lerp_(self.state[parameter].get("first", parameter), 0.5).add_(0.125)

    def step_and_clear(self):
        self.step()
        self.zero_grad()

    @torch.no_grad()
    def normalize(self):
        for parameter in self.param_groups[0]["params"]:
            parameter /= parameter.norm()


@kept.add
def an_optimizers_own_methods(lite):
    model, optimizer = trained(lite, Counting)
    backward(lite, model)
    optimizer.step_and_clear()
    optimizer.eval()
    assert (optimizer.count, optimizer.param_groups[0]["count"]) == (2, 2)
    return lite.full_state_dict(model), finish(lite, model, optimizer)


@pytest.mark.parametrize("name", kept)
@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        ("deepspeed_stage_1", 32),
        ("deepspeed_stage_2_offload", "bf16-true"),
        (stage_3, 32),
        (stage_3_offload, "bf16-true"),
    ],
)
def test_as_on_one_device(strategy, precision, name):
    expected = on_one_device(kept.functions[name], precision)
    tolerance = 1e-5 if precision == 32 else 2e-2
    assert_close(kept.results(name, strategy, precision=precision), [expected] * 2, tolerance)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3"])
def test_a_write_reaches_the_master_weights_and_leaves_their_other_bits(strategy):
    def run(lite):
        net = nn.Linear(4, 1, bias=False)
        nn.init.ones_(net.weight)
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=2**-11))
        for count in range(8):  # each step is too small for bf16 to show
            lite.backward(model(torch.ones(4)).sum())
            optimizer.step()
            optimizer.zero_grad()
            with lite.whole_weights(model):
                net.weight.data[0, 0] = 4 + count
            net.weight.data[0, 1] = -4.0
            with torch.no_grad():
                torch.clamp_(net.weight[0, 2:3], max=0.5)
        lite.backward(model(torch.zeros(4)).sum())
        optimizer.step()
        return lite.full_state_dict(model)["weight"].tolist()

    weights = LightningLite("cpu", strategy, precision="bf16-true").launch(run)
    assert weights == [[11.0, -4.0, 0.5 - 2**-8, 1 - 2**-8]]


def test_a_view_from_a_forward_stays_the_weight_on_one_rank_of_stage_3():
    def run(lite):
        model, views = lite.setup(Net()), []
        model.load_state_dict(initial)
        with model.head.register_forward_pre_hook(lambda layer, _: views.append(layer.weight.data)), torch.no_grad():
            model(INPUTS)
        with lite.whole_weights(model):
            views[0].mul_(2)
        return train_through_views(lite, model, lite.setup_optimizers(sgd(model)), views)

    initial = Net().state_dict()
    assert_close(LightningLite("cpu", stage_3()).launch(run), on_one_device(run), 1e-5)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3"])
def test_aliases_that_the_engine_cannot_keep_raise(strategy):
    def run(lite):
        net = Net()
        view = net.stem.weight.data = net.stem.weight.data.T.contiguous().T
        model, optimizer = trained(lite, model=lambda: net)
        view.zero_()
        with pytest.raises(MisconfigurationException, match="did not reach the model"):
            step(lite, model, optimizer)
        tied = Net()
        tied.blocks[1].linear.weight.data = tied.blocks[0].linear.weight.data
        with pytest.raises(MisconfigurationException, match="same memory"):
            lite.setup(tied, sgd(tied))

    LightningLite("cpu", strategy).launch(run)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3"])
def test_one_ranks_write_that_keeps_all_sums_is_caught(strategy):
    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Linear(1021, 2))
        for count in range(3):
            if lite.is_global_zero and count == 1:
                model.weight.data.copy_(model.weight.data.flip(0))
            lite.backward(model(torch.ones(1021)).sum())
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(CollectiveError, match="written to"):
        on_ranks(run, strategy=strategy)


def test_a_write_through_data_that_was_taken_long_before_is_kept_on_stage_2():
    def run(lite):
        model, optimizer = prepare(lite, lambda net: torch.optim.SGD(net.parameters(), lr=0.0))
        row = model.head.weight.data[0]
        for value in (1.0, 2.0):
            row.fill_(value)
            weights = finish(lite, model, optimizer)
        return weights["head.weight"][0].tolist()

    assert LightningLite("cpu", "deepspeed_stage_2", precision="bf16-true").launch(run) == [2.0] * 7


def test_data_that_is_set_aside_outlasts_a_step_on_stage_2():
    def run(lite):
        model, optimizer = trained(lite)
        former = model.stem.weight.data
        model.stem.weight.data = former * 2
        current = model.stem.weight.data
        step(lite, model, optimizer)
        current.add_(former)
        return finish(lite, model, optimizer)

    assert_close(on_ranks(run, strategy="deepspeed_stage_2"), [on_one_device(run)] * 2, 1e-6)


def test_whole_values_stay_only_while_a_view_of_them_does():
    def kept_names(model):
        return [name for name, parameter in model.named_parameters() if managed_of(parameter).kept is not None]

    def run(lite):
        model, optimizer = trained(lite)
        with lite.whole_weights(model):
            row = model.stem.weight[0].detach()
        step(lite, model, optimizer)
        assert "stem.weight" in kept_names(model)
        del row
        # A thread of gloo may hold the output of a gather a little longer, which costs memory but changes no value.
        for _ in range(20):
            step(lite, model, optimizer)
            if not lite.all_reduce(len(kept_names(model))):
                return
        pytest.fail(f"{kept_names(model)} are still whole")

    on_ranks(run, strategy=stage_3())


def test_a_parameter_lies_in_the_flat_weights_unless_the_script_has_a_view_of_it():
    def run(lite):
        net = Net()
        view = net.stem.weight.detach()
        model, _ = trained(lite, model=lambda: net)
        assert view.is_set_to(net.stem.weight)
        assert len({parameter.untyped_storage().data_ptr() for parameter in model.parameters()}) == 2

    LightningLite("cpu", "deepspeed_stage_2").launch(run)


@pytest.mark.parametrize(("devices", "one_buffer"), [(1, False), (2, False), (2, True)])
def test_whole_weights_between_forward_and_backward(devices, one_buffer):
    def run(lite):
        model, optimizer = trained(lite)
        losses = []
        for _ in range(2):
            losses.append(F.mse_loss(model(INPUTS), TARGETS))
            with lite.whole_weights(model):
                model.stem.weight.norm().item()
            lite.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(model)

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_use_all_reduce_for_fetch_params": one_buffer}
    strategy = DeepSpeedStrategy(config={"zero_optimization": zero})
    assert_close(on_ranks(run, strategy=strategy, devices=devices), [on_one_device(run)] * devices, 1e-6)


def test_values_that_are_not_there_are_refused_and_training_goes_on():
    def run(lite):
        model, optimizer = trained(lite)
        weight = model.stem.weight
        for use in (
            weight.norm,
            lambda: weight.data.clamp_(0),
            lambda: setattr(weight, "data", torch.zeros(7, 5)),
            lambda: setattr(torch.zeros(7, 5), "data", weight.data),
            lambda: copy.deepcopy(model.module),
            lambda: torch.save(model.state_dict(), io.BytesIO()),
            lambda: model.module.half(),
            lambda: model.loss(torch.ones(1, 5), weight),
        ):
            with pytest.raises(MisconfigurationException, match="whole_weights"):
                use()
        model.to(lite.device)
        return finish(lite, model, optimizer)

    expected = on_one_device(lambda lite: finish(lite, *trained(lite)))
    assert_close(on_ranks(run, strategy=stage_3()), [expected] * 2, 1e-5)


def _clip_after_a_plain_backward(lite, model, optimizer):
    optimizer.zero_grad()
    model(INPUTS).sum().backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)


def _clip_inside(lite, model, optimizer):
    with lite.whole_weights(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def _drop_one_gradient(lite, model, optimizer):
    model.stem.weight.grad = None
    optimizer.step()


def _resize(lite, model, optimizer):
    with lite.whole_weights(model):
        model.head.weight.data = torch.zeros(3, 7)
    optimizer.step()


def _load_into_the_original(lite, model, optimizer):
    _, other = on_plain_pytorch()
    optimizer.optimizer.load_state_dict(other.state_dict())
    optimizer.step()


def on_plain_pytorch():
    net = Net()
    optimizer = Counting(net)
    net(INPUTS).sum().backward()
    optimizer.step()
    return net, optimizer


REFUSED = {
    "clip_gradients": lambda lite, model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "lite.clip_gradients": _clip_after_a_plain_backward,
    "even inside `whole_weights`": _clip_inside,
    "cannot follow.*stem.weight": _drop_one_gradient,
    "SGD would step": lambda lite, model, optimizer: sgd(model).step(),
    "Counting would step": lambda lite, model, optimizer: optimizer.optimizer.step(),
    r"state\[parameter\]": lambda lite, model, optimizer: optimizer.optimizer.eval(),
    "normalize` uses `norm`": lambda lite, model, optimizer: optimizer.normalize(),
    "Make a new optimizer": _resize,
    "the original's": _load_into_the_original,
}


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3"])
@pytest.mark.parametrize("reason", REFUSED)
def test_refused(reason, strategy):
    def run(lite):
        model, optimizer = trained(lite, Counting)
        backward(lite, model)
        with pytest.raises(MisconfigurationException, match=reason):
            REFUSED[reason](lite, model, optimizer)

    LightningLite("cpu", strategy).launch(run)


@pytest.mark.parametrize(
    ("strategy", "written"), [("deepspeed_stage_2", "parameter group 0"), ("deepspeed_stage_3", r"head\.weight")]
)
def test_a_write_on_one_rank_is_not_mixed_into_the_others(strategy, written):
    def run(lite):
        model, optimizer = trained(lite)
        if lite.is_global_zero:  # this is undone before the step, so the ranks still agree
            saved = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(Net().state_dict())
            model.module.load_state_dict(saved)
        for count in range(2, 9):
            if lite.is_global_zero and count == 6:  # between two checks
                model.head.weight.data.copy_(model.head.weight.data.flip(0))
            step(lite, model, optimizer)

    with pytest.raises(CollectiveError, match=f"after step 8.*written to {written}"):
        on_ranks(run, strategy=strategy)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 2)])

    def forward(self, x, route):
        for index in route:
            x = self.experts[index](x)
        return x.square().mean()


@pytest.mark.parametrize(
    ("stage", "routes"), [(1, ([0], [2])), (2, ([0], [1])), (2, ([0, 1, 2], [1, 0, 2])), (3, ([0], [1]))], ids=str
)
def test_ranks_that_use_different_parameters_get_an_error(stage, routes):
    def run(lite):
        model, _ = prepare(lite, model=Experts)
        lite.backward(model(INPUTS, routes[lite.global_rank]))

    with pytest.raises(CollectiveError, match=r"(?s)same parameters.*experts\.\d.*ddp_find_unused_parameters_true"):
        on_ranks(run, strategy=DeepSpeedStrategy(stage=stage, ignore_unused_parameters=True))


@pytest.mark.parametrize("late_route", [[1, 0, 2], [0, 2]], ids=str)
def test_a_rank_that_departs_from_the_others_in_a_later_step_gets_an_error(late_route, monkeypatch):
    def run(lite):
        model, optimizer = prepare(lite, model=Experts)
        for route in ([0, 1, 2], [0, 1, 2], late_route if lite.global_rank else [0, 1, 2]):
            lite.backward(model(INPUTS, route))
            optimizer.step()
            optimizer.zero_grad()

    monkeypatch.setenv(CLOCK_SCALE, "0.2")
    with pytest.raises(CollectiveError, match="same parameters"):
        on_ranks(run, strategy="deepspeed_stage_2", timeout=30)


def test_a_dropped_model_that_kept_a_graph_does_not_count_as_a_second_one():
    def keeping_its_output():
        net = Net()
        net.head.register_forward_hook(lambda layer, inputs, output: setattr(layer, "kept", output))
        return net

    def run(lite):
        for _ in range(2):
            model, optimizer = prepare(lite, model=keeping_its_output)
            lite.backward(model(INPUTS).sum())
            optimizer.step()
        return lite.full_state_dict(model)

    assert_close(LightningLite("cpu", "deepspeed_stage_2").launch(run), on_one_device(run), 1e-5)


@pytest.mark.parametrize("options", [{"stage": 2, "offload_optimizer": True}, {"stage": 3}], ids=str)
def test_a_parameter_that_sits_out_a_step_is_left_alone(options, tmp_path):
    def run(lite):
        model, optimizer = prepare(lite, adamw, Experts)
        for route in ([0, 2], [1, 2], [0, 1, 2]):
            lite.save({"optimizer": optimizer}, tmp_path / str(lite.world_size))
            lite.load(tmp_path / str(lite.world_size), {"optimizer": optimizer})
            lite.backward(model(INPUTS, route))
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(model)

    strategy = DeepSpeedStrategy(ignore_unused_parameters=True, **options)
    assert_close(on_ranks(run, strategy=strategy), [on_one_device(run)] * 2, 1e-5)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3"])
def test_a_step_skipped_on_one_rank_is_named(strategy):
    def run(lite):
        model, optimizer = trained(lite)
        backward(lite, model)
        if lite.is_global_zero:
            optimizer.step()
        optimizer.zero_grad()
        step(lite, model, optimizer)

    with pytest.raises(CollectiveError, match=r"optimizer\.step"):
        on_ranks(run, strategy=strategy, timeout=30)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", stage_3()], ids=["2", "3"])
def test_blocks_that_are_compiled_in_place(strategy):
    def compiled():
        net = Net()
        for block in net.blocks:
            block.compile(backend="aot_eager")
        return net

    weights = LightningLite("cpu", strategy).launch(lambda lite: finish(lite, *trained(lite, model=compiled)))
    assert_close(weights, on_one_device(lambda lite: finish(lite, *trained(lite))), 1e-5)

"""What DeepSpeed gets silently wrong when left alone, and what it cannot do. The rest is in the conformance suite."""

import copy
import pickle
import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

from lite import LightningLite, MisconfigurationException
from lite.strategies import DeepSpeedStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import SCENARIOS, Net, adamw, loader, prepare, sgd
from tests.support import ROOT, assert_close, on_ranks, run_python, write_script

STAGES = ["deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]
WITH_OFFLOAD = [*STAGES, "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"]


def assert_like_plain(function, strategy, devices=2, tolerance=1e-5, **options):
    results = on_ranks(function, strategy=strategy, devices=devices, **options)
    assert_close(results, [function(Plain())] * devices, tolerance)


def one_step(lite, model, optimizer):
    lite.backward(model(torch.ones(2, 5, device=getattr(lite, "device", None))).mean(), model=model)
    optimizer.step()
    optimizer.zero_grad()


def two_steps(lite, model, optimizer, after_step=lambda: None):
    """The second one depends on the optimizer's state."""
    for x, y in loader(lite, 24):
        lite.backward(F.mse_loss(model(x), y), model=model)
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return lite.full_state_dict(model)


def awkward_gradients(lite):
    """Gradients far above norm 1 are discarded after their exchange, clipped, and added to after the clipping."""
    model, optimizer = prepare(lite)
    norms = []
    for x, y in loader(lite, 24):
        optimizer.step()  # there are no gradients, so momentum must not move anything
        lite.backward(model(x).square().mean())
        optimizer.zero_grad()
        for _ in range(2):
            lite.backward(F.mse_loss(model(x), y) * 5)
            norms.append(lite.clip_gradients(model, optimizer, max_norm=2.0).cpu() / 10)
        with lite.no_backward_sync(model):  # the engine's own `no_sync` asserts from stage 2 on
            lite.backward(F.l1_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model), norms


@pytest.mark.parametrize("strategy", WITH_OFFLOAD)
def test_gradients_behave_as_in_plain_pytorch(strategy):
    assert_like_plain(awkward_gradients, strategy)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 40},
        {"stage": 1, "offload_optimizer": True},
        {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 40},
        {"stage": 2, "contiguous_gradients": False, "reduce_scatter": False},
        {"stage": 3, "param_persistence_threshold": 0, "max_reuse_distance": 0, "sub_group_size": 20},
    ],
    ids=str,
)
def test_zero_options_keep_the_answer(options, tmp_path):
    def resumed(lite):
        model, optimizer = prepare(lite, adamw)
        two_steps(lite, model, optimizer)
        if not isinstance(lite, Plain):
            lite.save({"model": model, "optimizer": optimizer}, tmp_path / "c", sharded=True)
            two_steps(lite, model, optimizer)
            lite.load(tmp_path / "c", {"model": model, "optimizer": optimizer})
        return two_steps(lite, model, optimizer)

    assert_like_plain(lambda lite: (resumed(lite), awkward_gradients(lite)), DeepSpeedStrategy(**options))


class Signum(torch.optim.Optimizer):
    """Elementwise, and unknown to Lite."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * self.direction(parameter.grad)

    def direction(self, gradient):
        return torch.tanh(gradient * 10)


class Normalized(Signum):
    def direction(self, gradient):
        return gradient / gradient.norm()


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_other_optimizers_and_their_state(strategy, tmp_path):
    makers = [
        lambda net: Signum(net.parameters()),
        lambda net: torch.optim.Adagrad(net.parameters(), initial_accumulator_value=0.1),
        lambda net: torch.optim.NAdam(net.parameters(), eps=1e-6),
        lambda net: torch.optim.AdamW(net.parameters(), eps=1e-6, fused=True),
        lambda net: torch.optim.SGD([{"params": []}, {"params": [net.head.bias]}, {"params": [net.stem.bias]}], lr=0.1),
    ]

    def odd_model():
        net = Net()
        net.head.bias.requires_grad_(False)
        return net

    def each(lite, make):
        model, optimizer = prepare(lite, make, odd_model if make is makers[-1] else Net)
        one_step(lite, model, optimizer)
        if not isinstance(lite, Plain):
            lite.save({"optimizer": optimizer}, tmp_path / "c")
            lite.load(tmp_path / "c", {"optimizer": optimizer})
        return two_steps(lite, model, optimizer)

    assert_like_plain(lambda lite: [each(lite, make) for make in makers], strategy)


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_state_from_before_setup_and_from_rank_zero(strategy):
    def run(lite):
        torch.manual_seed(0)
        net = Net()
        net.register_buffer("marker", torch.zeros(2))
        optimizer = adamw(net)
        one_step(Plain(), net, optimizer)
        for tensor in net.state_dict().values():
            tensor += getattr(lite, "global_rank", 0)
        return two_steps(lite, *lite.setup(net, optimizer))

    assert_like_plain(run, strategy, devices=3)


@pytest.mark.parametrize("precision", [32, "bf16-true"])
@pytest.mark.parametrize("strategy", [*STAGES[1:], "deepspeed_stage_3_offload"])
def test_weights_loaded_after_a_step_take_effect_and_stay(strategy, precision):
    def run(lite):
        model, optimizer = prepare(lite, lambda net: torch.optim.SGD(net.parameters(), lr=0.0))
        wanted = Net().to(torch.float32 if precision == 32 else torch.bfloat16)
        x = torch.ones(2, 5, dtype=wanted.head.bias.dtype)
        for load in (model.load_state_dict, model.module.load_state_dict):
            one_step(lite, model, optimizer)
            wanted.apply(lambda layer: getattr(layer, "reset_parameters", int)())
            load(wanted.state_dict())
            with torch.no_grad():
                assert_close(model(x), wanted(x).float(), 1e-6 if precision == 32 else 2e-2)
            one_step(lite, model, optimizer)
            assert_close(lite.full_state_dict(model), wanted.state_dict())

    on_ranks(run, strategy=strategy, precision=precision)


def test_weights_changed_in_place_stay_on_stage_2():
    def run(lite):
        model, optimizer = prepare(lite)
        return two_steps(lite, model, optimizer, after_step=lambda: model.head.weight.data.clamp_(-0.1, 0.1))

    assert_like_plain(run, "deepspeed_stage_2")


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_other_ways_to_run_backward(strategy):
    def run(lite):
        model, optimizer = prepare(lite)
        for x, y in loader(lite, 24):
            F.mse_loss(model(x), y).backward()
            output = checkpoint(model, x.clone().requires_grad_(), use_reentrant=True)
            lite.backward(F.l1_loss(output, y))
            loss = F.mse_loss(model(x), y)
            (torch.Tensor.backward if isinstance(lite, Plain) else lite.backward)(loss, torch.tensor(0.5))
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(model)

    assert_like_plain(run, strategy)


@pytest.mark.parametrize("precision", ["bf16", 16])
def test_autocast_and_clipping_with_a_fused_optimizer(precision):
    class Dot(nn.Linear):
        def loss(self, x):
            assert torch.is_autocast_enabled("cpu")
            return self(x).float().sum() / 8

    def run(lite):
        net = Dot(2, 1, bias=False)
        model, optimizer = lite.setup(net, torch.optim.AdamW(net.parameters(), fused=True))
        lite.backward(model.loss(torch.tensor([[3.0, 4.0]])) / 8)
        return lite.clip_gradients(model, optimizer, max_norm=1.0) * 64

    assert_close(on_ranks(run, strategy="deepspeed", precision=precision), [torch.tensor(5.0)] * 2, 1e-6)


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_running_statistics_resume_on_each_rank(strategy, tmp_path):
    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Sequential(nn.BatchNorm1d(5), Net()))
        saved = two_steps(lite, model, optimizer)
        lite.save({"model": model}, tmp_path / "c")
        two_steps(lite, model, optimizer)
        lite.load(tmp_path / "c", {"model": model})
        assert_close(lite.full_state_dict(model), saved)

    on_ranks(run, strategy=strategy)


def test_a_stored_checkpoint_brings_back_master_weights_and_each_ranks_statistics():
    """The expected values are those of the run that saved it."""

    def run(lite):
        net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=2**-11, momentum=0.5))
        lite.load(
            ROOT / "tests/checkpoint/fixtures/deepspeed-bf16-stage-2.ckpt", {"model": model, "optimizer": optimizer}
        )
        mean = net[0].running_mean.tolist()
        for _ in range(3):
            x = torch.tensor([[1.0, 2.0], [3.0, 5.0], [4.0, 9.0]]) * (1 + lite.global_rank)
            lite.backward(model(x).exp().sum())
            optimizer.step()
            optimizer.zero_grad()
        return mean, net[0].bias.tolist(), net[1].weight.tolist()

    weights = [4.220008850097656e-05, -0.0026702880859375], [[-0.0076904296875, 0.376953125]]
    expected = [([0.5078125, 1.015625], *weights), ([1.015625, 2.03125], *weights)]
    assert on_ranks(run, strategy="deepspeed_stage_2", precision="bf16-true") == expected


def test_every_rank_evaluates_with_rank_zeros_statistics():
    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Sequential(nn.BatchNorm1d(5), Net()))
        two_steps(lite, model, optimizer)
        return model.eval()(torch.ones(1, 5)).detach()

    assert_close(on_ranks(run, strategy="deepspeed_stage_3"), on_ranks(run, strategy="ddp"), 1e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_hook_sees_the_mean_over_the_ranks(stage):
    def run(lite):
        model, optimizer = prepare(lite)
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return two_steps(lite, model, optimizer)

    assert_like_plain(run, DeepSpeedStrategy(stage=stage, param_persistence_threshold=10))


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_channels_last(strategy):
    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
        lite.backward(model(torch.randn(1, 2, 3, 3).to(memory_format=torch.channels_last)).square().mean())
        optimizer.step()
        return lite.full_state_dict(model)

    assert_like_plain(run, strategy)


def test_a_copy_is_plain_and_independent():
    def run(lite):
        model, optimizer = prepare(lite)
        weights = two_steps(lite, model, optimizer)
        twin, pickled = copy.deepcopy(model), pickle.dumps(model)
        two_steps(lite, model, optimizer)
        assert_close(twin.state_dict(), weights)
        with torch.no_grad():  # nothing is exchanged, so the ranks may differ in how often they call it
            for _ in range(2 + 3 * lite.global_rank):
                model(torch.ones(1, 5))
        return pickled, weights

    pickled, weights = on_ranks(run, strategy="deepspeed")[0]
    assert b"deepspeed" not in pickled
    plain = Net()
    plain.load_state_dict(weights)
    assert_close(pickle.loads(pickled)(torch.ones(1, 5)), plain(torch.ones(1, 5)))


def _thaw(lite):
    net = Net()
    net.head.requires_grad_(False)
    model, optimizer = lite.setup(net, sgd(net))
    one_step(lite, model.requires_grad_(), optimizer)


def _step_twice(lite):
    model, optimizer = prepare(lite)
    lite.backward(model(torch.ones(1, 5)).sum())
    optimizer.step()
    optimizer.step()


def _never_clear(lite):
    model, optimizer = prepare(lite)
    for _ in range(2):
        lite.backward(model(torch.ones(1, 5)).sum())
        optimizer.step()


def _wrap_the_originals_step(lite):
    net = Net()
    optimizer = sgd(net)
    optimizer.step = torch.compile(optimizer.step)
    lite.setup(net, optimizer)


def _wrap_the_originals_step_later(lite):
    model, optimizer = prepare(lite)
    optimizer.optimizer.step = partial(optimizer.optimizer.step)
    one_step(lite, model, optimizer)


def _read_the_gradient_in_a_hook(lite):
    net = Net()
    net.head.weight.register_post_accumulate_grad_hook(lambda weight: [weight.grad.clamp_(-1, 1), None][1])
    one_step(lite, *lite.setup(net, sgd(net)))


def _with_spare_layer():
    net = Net()
    net.spare = nn.Linear(2, 2)
    return net


def _uneven_steps(lite):
    net = Net()
    plain = adamw(net)
    one_step(Plain(), net, plain)
    state = plain.state_dict()
    state["state"][1]["step"] += 1
    prepare(lite, adamw)[1].load_state_dict(state)


def test_a_checkpoint_whose_optimizer_state_is_refused_leaves_the_weights_alone(tmp_path):
    net = Net()
    plain = adamw(net)
    one_step(Plain(), net, plain)
    next(iter(plain.state.values()))["step"] += 1
    torch.save({"model": net.state_dict(), "optimizer": plain.state_dict()}, tmp_path / "c")

    def run(lite):
        model, optimizer = prepare(lite, adamw)
        before = lite.full_state_dict(model)
        with pytest.raises(MisconfigurationException, match="another number of steps"):
            lite.load(tmp_path / "c", {"model": model, "optimizer": optimizer})
        assert_close(lite.full_state_dict(model), before)

    on_ranks(run, strategy="deepspeed_stage_2")


def _share_a_layer(lite):
    model, _ = prepare(lite)
    lite.setup(nn.Sequential(model.head))


REFUSED = {
    "Adafactor needs whole": lambda lite: prepare(lite, lambda net: torch.optim.Adafactor(net.parameters())),
    "Normalized needs whole": lambda lite: prepare(lite, lambda net: Normalized(net.parameters())),
    "ties an optimizer to one model": lambda lite: prepare(lite, lambda net: sgd(nn.ModuleList([net, Net()]))),
    "add_param_group": lambda lite: prepare(lite)[1].add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    "needs the optimizer's model": lambda lite: lite.setup_optimizers(sgd(Net())).step(),
    "sparse": lambda lite: prepare(lite, model=lambda: nn.Embedding(3, 2, sparse=True)),
    "torch.float32": lambda lite: prepare(lite, model=lambda: Net().bfloat16()),
    "head.weight": _thaw,
    "step twice": _step_twice,
    "zero_grad": _never_clear,
    "in place of its `step`": _wrap_the_originals_step,
    "Replace `step` on the optimizer that `setup` returns": _wrap_the_originals_step_later,
    "head.weight has no values": _read_the_gradient_in_a_hook,
    "spare.weight": lambda lite: one_step(lite, *prepare(lite, model=_with_spare_layer)),
    "another number of steps": _uneven_steps,
    "shares parameters": _share_a_layer,
}


@pytest.mark.parametrize("strategy", STAGES[1:])
@pytest.mark.parametrize("reason", REFUSED)
def test_refused_with_the_reason_and_a_strategy_that_can(reason, strategy):
    with pytest.raises(MisconfigurationException, match=f"{reason}.*strategy='ddp"):
        LightningLite("cpu", strategy).launch(REFUSED[reason])


@pytest.mark.parametrize("stage", [2, 3])
def test_unused_parameters_can_be_accepted(stage):
    strategy = DeepSpeedStrategy(stage=stage, ignore_unused_parameters=True)
    assert_like_plain(lambda lite: two_steps(lite, *prepare(lite, model=_with_spare_layer)), strategy)


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_a_shard_of_the_optimizer_is_never_passed_off_as_its_state(strategy):
    def run(lite):
        model, optimizer = prepare(lite)
        one_step(lite, model, optimizer)
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
        for either in (optimizer, optimizer.optimizer):
            with pytest.raises(MisconfigurationException, match=r"lite\.save"):
                either.state_dict()

    LightningLite("cpu", strategy).launch(run)


@pytest.mark.parametrize("strategy", WITH_OFFLOAD[1:])
def test_a_step_on_gradients_that_are_not_finite_is_taken_as_in_plain_pytorch(strategy):
    def run(lite):
        model, optimizer = prepare(lite)
        lite.backward(model(torch.ones(1, 5)).sum() * torch.nan)
        optimizer.step()
        return lite.full_state_dict(model)

    assert all(weight.isnan().all() for weight in LightningLite("cpu", strategy).launch(run).values())


def with_a_save_before_the_step(lite, between):
    """Two backward passes per step. Fresh objects take over after the first, or after the second."""
    model, optimizer = prepare(lite, adamw)
    for x, y in loader(lite, 24):
        for count, loss in enumerate((F.mse_loss, F.l1_loss)):
            with lite.no_backward_sync(model, enabled=count == 0):
                lite.backward(loss(model(x), y), model=model)
            if count == between and not isinstance(lite, Plain):
                with tempfile.TemporaryDirectory() as folder:
                    path = lite.broadcast(f"{folder}/c")
                    lite.save({"model": model, "optimizer": optimizer}, path, sharded=bool(count))
                    model, optimizer = prepare(lite, adamw)
                    lite.load(path, {"model": model, "optimizer": optimizer})
                    lite.barrier()
        lite.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize("strategy", WITH_OFFLOAD)
def test_pending_gradients_come_back_from_a_checkpoint(strategy):
    assert_like_plain(lambda lite: [with_a_save_before_the_step(lite, between) for between in (0, 1)], strategy)


def test_pending_gradients_of_another_stage_are_refused(tmp_path):
    def save(lite):
        model, _ = prepare(lite)
        lite.backward(model(torch.ones(1, 5)).sum())
        lite.save({"model": model}, tmp_path / "c")

    on_ranks(save, strategy="deepspeed_stage_2")
    with pytest.raises(MisconfigurationException, match="another DeepSpeed stage"):
        on_ranks(lambda lite: lite.load(tmp_path / "c", {"model": prepare(lite)[0]}), strategy="deepspeed_stage_3")


@pytest.mark.parametrize("strategy", STAGES[1:])
def test_a_step_that_the_script_has_wrapped_or_compiled(strategy):
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        scheduler = torch.optim.lr_scheduler.StepLR(getattr(optimizer, "optimizer", optimizer), 1)
        inner = torch.compile(optimizer.step, backend="eager")
        optimizer.step = lambda: [inner(), scheduler.step()]
        two_steps(lite, model, optimizer)

        @torch.compile(backend="eager")
        def finish(loss):
            lite.backward(loss)
            lite.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()

        optimizer.param_groups[0]["lr"] = 0.1
        finish(model(torch.ones(2, 5)).mean())
        return lite.full_state_dict(model)

    assert_like_plain(run, strategy)


def test_a_global_step_hook_runs_once_per_step_on_the_scripts_optimizer():
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        stepped = []
        with register_optimizer_step_post_hook(lambda own, *_: stepped.append(own)):
            one_step(lite, model, optimizer)
        assert stepped == [optimizer.optimizer]

    LightningLite("cpu", DeepSpeedStrategy(stage=3, sub_group_size=20)).launch(run)


def with_a_rotary_buffer(dtype):
    class Rotary(nn.Linear):
        def forward(self, positions):
            assert self.frequencies.dtype == torch.float32
            return super().forward(torch.sin(positions.float()[:, None] * self.frequencies).to(self.weight.dtype))

    net = nn.Sequential(Rotary(3, 40, dtype=dtype), nn.Linear(40, 4, dtype=dtype), nn.Linear(4, 1, dtype=dtype))
    net[0].register_buffer("frequencies", torch.tensor([1.0, 0.3123, 0.0317], dtype=torch.float32), persistent=False)
    net[1].requires_grad_(False)
    net._keep_in_fp32_modules_strict = ["bias"]  # DeepSpeed reads this list of transformers'
    return net


@pytest.mark.parametrize("strategy", STAGES[1:])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_half_precision_model_gets_the_dtypes_that_it_gets_on_one_device(precision, strategy):
    def run(lite):
        results = []
        for building in (nullcontext, lite.init_module):
            torch.manual_seed(0)
            with building():
                net = with_a_rotary_buffer(torch.bfloat16)
            model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1e-5))
            output = model(torch.arange(1000.0, 1004.0))
            lite.backward(output.sum(), model=model)
            optimizer.step()
            results.append((output.detach(), lite.full_state_dict(model)))
        return results

    expected = LightningLite("cpu", "single_device", precision=precision).launch(run)
    assert_close(on_ranks(run, strategy=strategy, precision=precision), [expected] * 2, 1e-7)


def test_a_rank_that_is_not_forked_gets_the_whole_strategy():
    strategy = LightningLite("cpu", DeepSpeedStrategy(stage=3, offload_optimizer=True), 2).strategy
    assert pickle.loads(pickle.dumps(strategy)).engine_config(Net()) == strategy.engine_config(Net())


def test_a_first_start_is_quiet_and_needs_no_compiler(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch
        from lite import LightningLite
        from lite.strategies import DeepSpeedStrategy

        def run(lite):
            net = torch.nn.Linear(2, 1, bias=False)
            torch.nn.init.zeros_(net.weight)
            model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
            lite.backward(model(torch.full((2,), 1.0 + 2 * lite.global_rank)).sum())
            optimizer.step()
            return lite.full_state_dict(model)["weight"].tolist()

        if __name__ == "__main__":
            strategy = DeepSpeedStrategy(stage=3, offload_optimizer=True, start_method="fork")
            print(LightningLite("cpu", strategy, 2).launch(run))
        """,
    )
    result = run_python(script, env={"PATH": tmp_path, "TORCH_EXTENSIONS_DIR": tmp_path / "built"})
    start_line = "Lite trains on 2 x cpu | 32-true | DeepSpeedStrategy shard=2 | 2 parameters, 1 on rank 0"
    assert result.stdout == f"{start_line}\n[[-2.0, -2.0]]\n"
    assert not (tmp_path / "built").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-4), (16, 5e-3), ("bf16-true", 3e-2), ("16-true", 1e-2)])
@pytest.mark.parametrize("strategy", WITH_OFFLOAD)
def test_on_a_gpu(strategy, precision, tolerance):
    scenario = SCENARIOS["windows_with_a_filler_and_clipping"]
    launch = partial(LightningLite, "cuda", strategy, 1, precision=precision)
    weights = {name: value.float() for name, value in launch().launch(scenario).items()}
    assert_close(weights, scenario(Plain()), tolerance)
    if precision == 32:
        assert_close(launch().launch(awkward_gradients), awkward_gradients(Plain()), tolerance)

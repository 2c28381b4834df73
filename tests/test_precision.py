import copy

import pytest
import torch
from torch import nn

from lite import LightningLite, MisconfigurationException
from lite.precision import LossScale, PrecisionPlugin
from tests.support import assert_close, on_ranks

HALF, BF16, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, extras):
        output = self.linear(x)
        self.seen = (x.dtype, extras["mask"].dtype, output.dtype)
        return {"output": output, "mask": extras["mask"]}


@pytest.mark.parametrize(
    ("names", "weights", "inside", "outside"),
    [
        ((32, "32", "32-true", None), SINGLE, SINGLE, SINGLE),
        ((64, "64-true"), DOUBLE, DOUBLE, DOUBLE),
        ((16, "16-mixed"), SINGLE, HALF, SINGLE),
        (("bf16", " BF16-Mixed"), SINGLE, BF16, SINGLE),
        (("16-true",), HALF, HALF, SINGLE),
        (("bf16-true",), BF16, BF16, SINGLE),
    ],
)
def test_dtypes(names, weights, inside, outside):
    for name in names:
        lite = LightningLite("cpu", precision=name)
        model = lite.setup(Spy())
        result = model(torch.ones(1, 2), extras={"mask": torch.ones(1, dtype=torch.int64)})
        assert (model.linear.weight.dtype, model.seen) == (weights, (weights, torch.int64, inside))
        assert (result["output"].dtype, result["mask"].dtype) == (outside, torch.int64)
        with lite.autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == inside
        with lite.init_module():
            assert nn.Linear(1, 1).weight.dtype == weights
        with lite.init_tensor():
            assert torch.ones(1).dtype == weights
        assert torch.get_default_dtype() == SINGLE


@pytest.mark.parametrize("dtype", [HALF, DOUBLE])
def test_32_casts_nothing(dtype):
    x = torch.ones(1, dtype=dtype)
    assert LightningLite("cpu").setup(nn.Identity())(x) is x


def test_a_plugin_of_the_users():
    class Doubling(PrecisionPlugin):
        def convert_output(self, data):
            return data * 2

    assert LightningLite("cpu", plugins=[Doubling()]).setup(nn.Identity())(torch.ones(1)) == 2


@pytest.mark.parametrize("precision", ["bf16", 16])
def test_clipping_unscales_first(precision):

    def run(lite):
        model = nn.Linear(2, 1, bias=False)
        model, optimizer = lite.setup(model, torch.optim.AdamW(model.parameters(), fused=True))
        before = model.weight.detach().clone()
        while torch.equal(model.weight, before):  # fp16 skips steps until its scale has come down
            optimizer.zero_grad()
            lite.backward(model(torch.tensor([[3.0, 4.0]])).sum())
            norm = lite.clip_gradients(model, optimizer, max_norm=1.0)
            gradient = model.weight.grad.clone()
            optimizer.step()
        return norm, gradient

    assert_close(on_ranks(run, precision=precision), [(torch.tensor(5.0), torch.tensor([[0.6, 0.8]]))] * 2, 1e-6)


def test_fp16_with_two_optimizers_equals_torchs_scaler(monkeypatch):
    monkeypatch.setattr(LossScale, "GROWTH_INTERVAL", 3)

    def parts():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        return net, *(torch.optim.SGD(layer.parameters(), lr=0.01) for layer in net)

    data = torch.randn(30, 8, 4, generator=torch.Generator().manual_seed(1))
    plain, *optimizers = parts()
    scaler, scales = torch.amp.GradScaler("cpu", growth_interval=3), []
    for x in data:
        with torch.autocast("cpu", HALF):
            output = plain(x.half())
        scaler.scale(output.float().square().mean() * 9).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    assert sorted(scales) != scales != sorted(scales, reverse=True)

    lite = LightningLite("cpu", precision=16)
    model, *optimizers = lite.setup(*parts())
    for x in data:
        lite.backward(model(x).square().mean() * 9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.state_dict(), plain.state_dict())


def test_fp16_gradients_that_outlast_another_optimizers_overflow():
    lite = LightningLite("cpu", precision=16)
    nets = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    (a, a_optimizer), (b, b_optimizer) = (lite.setup(net, torch.optim.SGD(net.parameters(), lr=1)) for net in nets)
    start, x = [net.weight.item() for net in nets], torch.ones(1)
    lite.backward(b(x).sum() / 8)
    lite.backward(a(x).sum() * 1e9)
    a_optimizer.step()
    a_optimizer.zero_grad()
    lite.backward(b(x).sum() / 8)
    b_optimizer.step()
    assert [net.weight.item() for net in nets] == [start[0], pytest.approx(start[1] - 0.25)]


def test_fp16_keeps_gradients_that_would_underflow():
    lite = LightningLite("cpu", precision=16)
    net = nn.Linear(1, 1, bias=False)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0))
    lite.backward(model(torch.ones(1)).sum() * 2**-30)
    optimizer.step()
    assert net.weight.grad.item() == 2**-30


def test_fp16_clipping_by_value_does_not_hide_an_overflow():
    lite = LightningLite("cpu", precision=16)
    net = nn.Linear(1, 1, bias=False)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1))
    start = net.weight.item()
    lite.backward(model(torch.ones(1)).sum() * 1e9)
    lite.clip_gradients(model, optimizer, clip_val=1.0)
    optimizer.step()
    assert net.weight.item() == start


def test_an_fp16_closure_is_tried_again_at_a_lower_scale():
    lite = LightningLite("cpu", precision=16)
    net = nn.Linear(1, 1, bias=False)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1))
    start = net.weight.item()
    optimizer.step(lambda: lite.backward(model(torch.ones(1)).sum() * 8))
    assert net.weight.item() == pytest.approx(start - 8)


def test_backward_passes_its_arguments_on():
    lite, x = LightningLite("cpu"), torch.ones(2, requires_grad=True)
    y = x * x
    lite.backward(y, torch.tensor([1.0, 2.0]), retain_graph=True)
    lite.backward(y.sum())
    assert x.grad.tolist() == [4, 6]


@pytest.mark.parametrize("limits", [{}, {"clip_val": 1, "max_norm": 1}, {"max_norm": -1}])
def test_clipping_needs_one_limit(limits):
    lite, net = LightningLite("cpu"), nn.Linear(1, 1)
    with pytest.raises(MisconfigurationException, match="clip_gradients"):
        lite.clip_gradients(*lite.setup(net, torch.optim.SGD(net.parameters())), **limits)


def test_a_step_on_gradients_that_are_still_scaled_is_refused():
    lite, net, other = LightningLite("cpu", precision=16), nn.Linear(2, 1), nn.Linear(2, 1)
    model, before = lite.setup(net), net.weight.clone()
    lite.backward(model(torch.ones(2)).sum() / 100)
    with pytest.raises(MisconfigurationException, match=r"still carry fp16's loss scale.*`setup`"):
        torch.optim.SGD(net.parameters(), lr=1.0).step()
    assert_close(net.weight, before)
    other(torch.ones(2)).sum().backward()
    torch.optim.SGD(other.parameters(), lr=1.0).step()  # none of Lite's business
    lite.setup_optimizers(torch.optim.SGD(net.parameters(), lr=1.0)).step()
    assert_close(net.weight, before - 0.01, 1e-4)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_torchs_own_clipping_sees_true_fp16_gradients(clip):
    lite, net = LightningLite("cpu", precision=16), nn.Linear(2, 1, bias=False)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
    before = net.weight.detach().clone()
    for factor in (1e9, 1 / 64):  # the first step overflows, and is skipped
        optimizer.zero_grad()
        lite.backward(model(torch.tensor([3.0, 4.0])).sum() * factor)
        clip(model.parameters(), 1.0)
        optimizer.step()
    assert_close(net.weight.detach(), before - torch.tensor([3.0, 4.0]) / 64, 1e-6)


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.norm.running_mean.normal_()
        self.register_buffer("mask", torch.tensor([0.0, 1.0, -1e9, -torch.inf]))
        self.register_buffer("inv_freq", 10000 ** -torch.linspace(0, 1, 4), persistent=False)

    def forward(self, x, times):
        return times


def test_times_that_bf16_would_merge_get_a_note_and_can_be_kept(capsys):
    lite, times = LightningLite("cpu", precision="bf16-true"), torch.tensor([998.0, 999.0, 1001.0])
    model = lite.setup(Clock().bfloat16())
    model(torch.randn(3) * 50, times=torch.tensor([-1e9, 0.123, 255.0]))
    assert model(torch.ones(3), times=lite.keep_float32(times.clone())).tolist() == [998, 999, 1001]
    assert not capsys.readouterr().err
    for _ in range(2):
        assert model(torch.ones(3), times=times).tolist() == [1000] * 3
    (note,) = capsys.readouterr().err.splitlines()
    assert "argument `times`" in note and "lite.keep_float32" in note


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"])
def test_frequencies_that_bf16_would_round_get_a_note_and_can_be_kept(strategy, capfd):
    def run(lite):
        rounded, kept = Clock(), Clock()
        lite.keep_float32(kept.get_buffer("inv_freq"))
        for net in (rounded, kept):
            lite.setup(net, torch.optim.SGD(net.parameters()))
        return rounded.inv_freq.dtype, kept.inv_freq

    for dtype, frequencies in on_ranks(run, strategy=strategy, precision="bf16-true"):
        assert dtype == BF16
        assert_close(frequencies, Clock().inv_freq)
    (note,) = [line for line in capfd.readouterr().err.splitlines() if "rounds" in line]
    assert "the buffer `inv_freq`, which" in note and "lite.keep_float32(model.get_buffer('inv_freq'))" in note


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 4)
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 1).requires_grad_(False)

    def forward(self, coordinates):
        return self.frozen(self.norm(self.linear((coordinates * 1000).sin())))


@pytest.mark.parametrize("arrives_in", [SINGLE, BF16, HALF])
@pytest.mark.parametrize(("strategy", "devices"), [("single_device", 1), ("ddp", 2), ("fsdp", 2)])
def test_a_mixed_precision_trains_as_autocast_does_on_float32_weights(strategy, devices, arrives_in):
    def train(model, optimizer, backward):
        for _ in range(3):
            optimizer.zero_grad()
            backward(model(torch.linspace(0, 1, 1000)[:, None]).float().square().mean())
            optimizer.step()

    def run(lite):
        net = copy.deepcopy(start)
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1e-3))
        train(model, optimizer, lite.backward)
        return lite.full_state_dict(model)

    torch.manual_seed(0)
    start = Waves().to(arrives_in)
    plain = copy.deepcopy(start)
    plain.linear.float(), plain.norm.float()
    train(
        torch.autocast("cpu", BF16)(plain.forward), torch.optim.SGD(plain.parameters(), lr=1e-3), torch.Tensor.backward
    )
    trained = on_ranks(run, strategy=strategy, devices=devices, precision="bf16")[0]
    assert_close(trained, plain.state_dict(), 1e-6)


def test_a_half_weight_that_is_unfrozen_later_is_refused():
    lite, net = LightningLite("cpu", precision="bf16"), Waves().bfloat16()
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters()))
    net.frozen.requires_grad_()
    lite.backward(model(torch.rand(4, 1)).sum())
    with pytest.raises(MisconfigurationException, match=r"`frozen.weight` would train in torch.bfloat16.*float\(\)"):
        optimizer.step()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_a_true_precision_leaves_the_buffers_of_a_model_that_is_in_its_dtype(strategy):
    def run(lite):
        net = Clock().bfloat16()
        net.inv_freq = Clock().inv_freq
        net.head = nn.BatchNorm1d(3)
        lite.setup(net, torch.optim.SGD(net.parameters()))
        return net.inv_freq, net.head.running_mean.dtype

    for frequencies, statistics in on_ranks(run, strategy=strategy, precision="bf16-true"):
        assert_close(frequencies, Clock().inv_freq)
        assert statistics == BF16

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.collectives import shared_memory
from lite.strategies import DDPStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, adamw, loader, prepare, sgd, train
from tests.conformance.test_resume import run as train_until
from tests.support import Cases, assert_close, on_ranks

missed = Cases()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)

    def forward(self, x):
        return self.a(x)


def own_input(lite):
    return torch.tensor([1.0 + 2 * lite.global_rank])


def with_sgd(lite, net, *extra):
    return lite.setup(net, torch.optim.SGD([*net.parameters(), *extra], lr=1.0))


def test_keywords_reach_torchs_ddp():
    def run(lite):
        return lite.setup(Net())._lite_handle.ddp.bucket_bytes_cap

    assert on_ranks(run, strategy=DDPStrategy(bucket_cap_mb=3)) == [3 << 20] * 2
    with pytest.raises(MisconfigurationException, match="Did you mean 'bucket_cap_mb'"):
        DDPStrategy(bucket_cap=3)


def test_a_compression_hook():
    def run(lite):
        model = lite.setup(nn.Linear(1, 1, bias=False))
        lite.backward(model(own_input(lite) + 1e-4).sum())
        return model.weight.grad.item()

    assert on_ranks(run, strategy=DDPStrategy(ddp_comm_hook=default_hooks.fp16_compress_hook)) == [2.0, 2.0]


@pytest.mark.parametrize("frozen", [False, True])
def test_ranks_start_from_rank_zeros_weights(frozen):
    def run(lite):
        torch.manual_seed(lite.global_rank)
        return lite.setup(Net().requires_grad_(not frozen)).state_dict()

    torch.manual_seed(0)
    assert_close(on_ranks(run), [Net().state_dict()] * 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_buffer_that_the_model_tells_ddp_to_ignore_stays_the_ranks_own(frozen):
    def run(lite):
        net = nn.Linear(1, 1).requires_grad_(not frozen)
        for name in ("own", "shared"):
            net.register_buffer(name, own_input(lite))
        net._ddp_params_and_buffers_to_ignore = ["own"]
        model = lite.setup(net)
        return model.own.item(), model.shared.item()

    assert on_ranks(run) == [(1, 1), (3, 1)]


def test_different_models_are_an_error():
    with pytest.raises(CollectiveError, match=r"rank 0: weight \(1, 1\)\n  rank 1: weight \(1, 2\)"):
        on_ranks(lambda lite: lite.setup(nn.Linear(1 + lite.global_rank, 1)))


def test_unused_parameters():
    def run(lite):
        model, optimizer = with_sgd(lite, TwoHeads())
        lite.backward(model(own_input(lite)).sum())
        optimizer.step()
        return model.a.weight.grad.item(), model.b.weight.grad

    with pytest.raises(MisconfigurationException, match=r"b\.weight.*ddp_find_unused_parameters_true"):
        on_ranks(run)
    assert on_ranks(run, strategy="ddp_find_unused_parameters_true") == [(2.0, None)] * 2


def test_gradients_that_ddp_alone_would_leave_local():
    def run(lite):
        net, loose = TwoHeads(), nn.Parameter(torch.ones(1))
        net.b.requires_grad_(False)
        model, optimizer = with_sgd(lite, net, loose)
        net.b.requires_grad_(True)
        x = own_input(lite)
        lite.backward((model.a(x) + model.b(x) + loose * x).sum())  # submodules, a thawed one, and a stray parameter
        norm = lite.clip_gradients(model, optimizer, max_norm=100)
        optimizer.step()
        return [parameter.grad.item() for parameter in (net.a.weight, net.b.weight, loose)], round(norm.item() ** 2)

    assert on_ranks(run) == [([2.0, 2.0, 2.0], 12)] * 2


def test_a_plain_backward_is_exchanged_too():
    def run(lite):
        model = lite.setup(nn.Linear(1, 1, bias=False))
        model(own_input(lite)).sum().backward()
        return model.weight.grad.item()

    assert on_ranks(run) == [2.0, 2.0]


def test_no_backward_sync_keeps_gradients_local_until_they_are_needed():
    def run(lite):
        model, optimizer = with_sgd(lite, nn.Linear(1, 1, bias=False))
        with lite.no_backward_sync(model):
            lite.backward(model(own_input(lite)).sum())
        local = model.weight.grad.item()
        optimizer.step()
        return local, model.weight.grad.item()

    assert on_ranks(run) == [(1.0, 2.0), (3.0, 2.0)]


def test_buffers_agree_in_the_evaluation_after_a_step_and_two_forwards_may_share_a_backward():
    def run(lite):
        model, optimizer = with_sgd(lite, nn.BatchNorm1d(1))
        x = torch.randn(4, 1) + lite.global_rank
        lite.backward(model(x).square().sum() + model(2 * x).sum())
        optimizer.step()
        return model.eval()(torch.ones(1, 1)).detach(), model.state_dict()

    assert_close(*on_ranks(run))


def test_sparse_gradients():
    def run(lite):
        model, optimizer = with_sgd(lite, nn.Embedding(3, 1, sparse=True))
        lite.backward(model(torch.tensor([lite.global_rank])).sum())
        lite.clip_gradients(model, optimizer, clip_val=10)
        return model.weight.grad.to_dense().flatten().tolist()

    assert on_ranks(run) == [[0.5, 0.5, 0.0]] * 2


def test_a_window_exchanges_gradients_once():
    exchanges = []

    def counting(state, bucket):
        exchanges.append(1)
        return default_hooks.allreduce_hook(state, bucket)

    def run(lite):
        model, optimizer = prepare(lite, adamw)
        for window in lite.accumulate(loader(lite, 60), steps=3):
            for x, _ in window:
                lite.backward(model(x).mean())
            optimizer.step()
        return len(exchanges)

    assert on_ranks(run, strategy=DDPStrategy(ddp_comm_hook=counting)) == [2, 2]


def test_without_shared_memory_it_says_so_and_still_resumes_exactly(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("LITE_SHARED_MEMORY", "1")
    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path / "absent"))
    straight = on_ranks(lambda lite: train_until(lite, 7, save=[(3, tmp_path / "c", False)]), devices=3)
    assert capfd.readouterr().err.count("gradients go through gloo") == 1
    assert_close(on_ranks(lambda lite: train_until(lite, 7, tmp_path / "c"), devices=3), straight)


def test_dp_gives_each_chunk_its_part_of_the_batch():
    class Shapes(nn.Module):
        def forward(self, x, scale):
            return {"rows": x * scale, "count": torch.tensor(len(x)), "name": "a"}

    result = LightningLite("cpu", "dp", devices=3).setup(Shapes())(torch.arange(7), scale=2)
    assert (result["rows"].tolist(), result["count"].tolist(), result["name"]) == ([*range(0, 14, 2)], [3, 3, 1], "a")


@missed.add
def layer_added_later(lite):
    torch.manual_seed(0)
    model = lite.setup(nn.Sequential(nn.Linear(5, 3)))
    model.head = nn.Linear(3, 2)
    return train(lite, model, lite.setup_optimizers(sgd(model)))


@missed.add
def thawed_entirely(lite):
    model, optimizer = prepare(lite, model=lambda: Net().requires_grad_(False))
    return train(lite, model.requires_grad_(), optimizer)


@missed.add
def cast_and_cast_back(lite):
    model, optimizer = prepare(lite)
    train(lite, model, optimizer)
    model.zero_grad()
    return train(lite, model.double().float(), optimizer)


@missed.add
def gradients_assigned_by_the_script(lite):
    model, optimizer = prepare(lite)
    for x, y in loader(lite):
        gradients = torch.autograd.grad(model.loss(x, y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return lite.full_state_dict(model)


@missed.add
def two_models_on_one_backbone(lite):
    torch.manual_seed(0)
    backbone = nn.Linear(5, 3)
    nets = nn.ModuleList(nn.Sequential(backbone, nn.Linear(3, 2)) for _ in range(2))
    models, optimizer = [lite.setup(net) for net in nets], lite.setup_optimizers(sgd(nets))
    for x, y in loader(lite):
        lite.backward(sum((model(x) - y).square().mean() for model in models))
        optimizer.step()
        optimizer.zero_grad()
    return nets.state_dict()


@missed.add
def one_head_after_the_other(lite):
    """The first model is dropped, and no optimizer is set up."""
    torch.manual_seed(0)
    backbone = nn.Linear(5, 3)
    for _ in range(2):
        model = lite.setup(nn.Sequential(backbone, nn.Linear(3, 2)))
        weights = train(lite, model, sgd(model))
    return weights


@missed.add
def heads_in_turn(lite):
    torch.manual_seed(0)
    backbone = nn.Linear(5, 3)
    nets = nn.ModuleList(nn.Sequential(backbone, nn.Linear(3, 2)) for _ in range(2))
    for model, optimizer in [lite.setup(net, sgd(net)) for net in nets] * 2:
        train(lite, model, optimizer, epochs=1)
    return nets.state_dict()


@pytest.mark.parametrize("name", missed)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true"])
def test_gradients_that_torchs_ddp_would_miss(name, strategy):
    assert_close(missed.results(name, strategy), [missed.functions[name](Plain())] * 2, 1e-6)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_parameter_outside_the_model_starts_from_rank_zeros_value(strategy):
    def run(lite):
        centre = nn.Parameter(own_input(lite))
        with_sgd(lite, Net(), centre)
        return centre.item()

    assert on_ranks(run, strategy=strategy) == [1.0, 1.0]


def test_a_step_communicates_only_where_something_is_left_to_exchange():
    def run(lite):
        model, optimizer = with_sgd(lite, nn.BatchNorm1d(1), nn.Parameter(torch.ones(1)))
        answers = []
        for paused in (False, True):
            with lite.no_backward_sync(model, paused):
                lite.backward(model(torch.randn(4, 1)).square().sum() * optimizer.param_groups[0]["params"][-1])
            answers.append(optimizer._lite_handle.exchanges_in_step)
            optimizer.step()
        return answers

    assert on_ranks(run) == [[False, True]] * 2


@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded"])
def test_a_step_that_one_rank_skips_is_named(strategy):
    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Sequential(nn.BatchNorm1d(5), Net()))
        for index, (x, _) in enumerate(loader(lite)):
            lite.backward(model(x).mean())
            if index != 1 or lite.is_global_zero:
                optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(CollectiveError, match="step"):
        on_ranks(run, strategy=strategy, timeout=60)


def local_gradients(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def test_weights_that_differ_on_purpose_raise_no_alarm():
    def run(lite, ignored):
        net = TwoHeads()
        net._ddp_params_and_buffers_to_ignore = ignored
        model, optimizer = with_sgd(lite, net)
        for _ in range(3):
            lite.backward((model(own_input(lite)) + model.b(own_input(lite))).sum())
            optimizer.step()
        return net.b.weight.item()

    def with_own_group(lite):
        lite.strategy.ddp_kwargs["process_group"] = torch.distributed.new_subgroups(1)[0]
        return run(lite, [])

    for first, second in (
        on_ranks(run, ["b.weight"]),
        on_ranks(run, [], strategy=DDPStrategy(ddp_comm_hook=local_gradients)),
        on_ranks(with_own_group),
    ):
        assert abs(first - second) > 1


def test_torchs_optimizer_in_backward():
    def run(lite):
        from torch.distributed.optim import _apply_optimizer_in_backward

        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 1.0})
        lite.backward(lite.setup(net)(own_input(lite)).sum())
        return net.weight.item()

    assert_close(on_ranks(run, devices=3), [-3.0] * 3, 1e-6)


def test_a_hook_runs_on_every_rank_if_any_used_its_parameter():
    def run(lite):
        def update(parameter):
            parameter.data.sub_(parameter.grad)
            parameter.grad = None

        net = TwoHeads()
        for parameter in net.parameters():
            nn.init.zeros_(parameter)
            parameter.register_post_accumulate_grad_hook(update)
        model = lite.setup(net)
        lite.backward((model.a if lite.is_global_zero else model.b)(own_input(lite)).sum())
        return net.a.weight.item(), net.b.weight.item()

    assert on_ranks(run, strategy="ddp_find_unused_parameters_true") == [(-0.5, -1.5)] * 2

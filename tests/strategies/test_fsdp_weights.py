"""FSDP's weights outside the forward: each script gives plain PyTorch's result, or an error that names the fix."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from lite import CollectiveError, MisconfigurationException
from lite.strategies import FSDPStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Block, Net, adamw, dataset, prepare, sgd, train
from tests.strategies.sharding_cases import Odd
from tests.support import Cases, assert_close, on_ranks

same = Cases()
checks = Cases()
X = torch.linspace(-1, 1, 10).view(2, 5)


def share(lite):
    """This rank's part of one batch."""
    x, y = dataset()[:12]
    own = slice(lite.global_rank, None, lite.world_size)
    return x[own], y[own]


def backward(lite, model):
    x, y = share(lite)
    lite.backward(F.mse_loss(model(x), y))


def steps(lite, model, optimizer, count=2):
    for _ in range(count):
        backward(lite, model)
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def refused(match):
    return pytest.raises(MisconfigurationException, match=match)


def with_block(kind):
    def model():
        net = Net()
        net.blocks = nn.ModuleList([kind(7), kind(7)])
        return net

    return model


# Outside whole_weights


@same.add
def reads(lite):
    model, _ = prepare(lite)
    weight = model.blocks[0].linear.weight
    average = nn.Parameter(torch.zeros(7, 7))
    average.data = weight.data.clone()
    return [
        weight.norm().item(),
        weight.norm(float("inf")).item(),
        float(weight.detach().abs().max()),
        weight.mean().item(),
        weight.sum().item(),
        weight.std().item(),
        weight.argmax().item(),
        (weight > 0).sum().item(),
        weight.tolist(),
        weight[5, 1].item(),
        float(f"{weight.norm():.4f}"),
        weight.detach().numpy(),
        (torch.ones(2, 7) @ weight.T).detach(),
        torch.cat([parameter.detach().flatten() for parameter in model.parameters()]),
        torch.zeros(7, 7).copy_(weight.data),
        average.detach(),
        pickle.loads(pickle.dumps(weight.detach().sum())),
    ]


@same.add
def writes(lite):
    model, optimizer = prepare(lite)
    weight = model.blocks[0].linear.weight
    weight.data = torch.linspace(0, 1, 49).view(7, 7)
    weight.data[6].zero_()
    weight.data[:, 2] = 0.5
    weight[1].data.mul_(2)
    weight.data.view(-1)[::5].neg_()
    weight.data.mul_(torch.arange(7.0) / 7)
    weight.data.fill_diagonal_(0.3)
    model.stem.weight.data += torch.arange(7.0)[:, None] / 10
    with torch.inference_mode():
        model.head.weight[1] = 0.1
    return steps(lite, model, optimizer)


@same.add
def initializers_after_setup(lite):
    model, optimizer = prepare(lite)
    torch.manual_seed(1)
    nn.init.normal_(model.stem.weight, std=0.1)
    nn.init.xavier_uniform_(model.blocks[0].linear.weight)
    nn.init.orthogonal_(model.blocks[1].linear.weight)
    nn.init.trunc_normal_(model.head.weight, std=0.1)
    nn.init.constant_(model.head.bias, 0.2)
    model.stem.bias.data.add_(torch.randn_like(model.stem.bias))
    return steps(lite, model, optimizer)


@same.add
def a_view_that_is_held_across_steps(lite):
    model, optimizer = prepare(lite)
    row = model.stem.weight.data[5]
    steps(lite, model, optimizer)
    row.mul_(0.5)
    return row.tolist(), steps(lite, model, optimizer)


@same.add
def references_from_before_setup(lite):
    torch.manual_seed(0)
    net = Net()
    earlier = list(net.parameters())
    model, optimizer = lite.setup(net, sgd(net))
    earlier[1].requires_grad_(False)
    earlier[0].data.mul_(2)
    backward(lite, model)
    norm = nn.utils.clip_grad_norm_(earlier, 0.1).item()
    optimizer.step()
    return norm, earlier[0].tolist(), lite.full_state_dict(model)


@same.add
def references_from_between_forward_and_backward(lite):
    model, optimizer = prepare(lite)
    x, y = share(lite)
    loss = F.mse_loss(model(x), y)
    parameters = list(model.parameters())
    snapshot = model.head.weight.detach()
    lite.backward(loss)
    seen = snapshot.tolist()
    nn.utils.clip_grad_value_(parameters, 0.01)
    optimizer.step()
    return seen, parameters[0].tolist(), lite.full_state_dict(model)


@same.add
def writes_while_the_root_is_gathered(lite):
    model, optimizer = prepare(lite)
    shard = model.stem.weight
    steps(lite, model, optimizer, 10)
    model(X)
    model.head.weight.data.clamp_(-0.1, 0.1)
    model(X)
    model.head.bias.data = torch.ones(2)
    shard.data.mul_(0.5)
    return model(X).detach(), steps(lite, model, optimizer)


@same.add
def forwards_that_write_their_weights(lite):
    class Constrained(Block):
        def forward(self, x):
            self.linear.weight.data = self.linear.weight.data.renorm(2, 0, 0.5)
            self.linear.bias.data.clamp_(-0.3, 0.3)
            return super().forward(x)

    class Shrinking(Block):
        def forward(self, x):
            with torch.no_grad():
                self.linear.weight.mul_(0.9)
            return super().forward(x)

    return [steps(lite, *prepare(lite, model=with_block(kind)), 11) for kind in (Constrained, Shrinking)]


@same.add
def methods_that_change_the_model(lite):
    class Editing(Net):
        def edit(self):
            self.stem.requires_grad_(False)
            self.head.weight.data = self.head.weight * 2
            self.blocks[0].linear.reset_parameters()
            return self.head.bias.detach()

    model, optimizer = prepare(lite, model=Editing)
    return model.edit().tolist(), steps(lite, model, optimizer)


@same.add
def methods_that_use_the_gradients(lite):
    class Managing(Net):
        def clip(self):
            return nn.utils.clip_grad_norm_(self.parameters(), 0.1).item()

        def fresh_loss(self, x, y):
            self.zero_grad()
            return self.loss(x, y)

    model, optimizer = prepare(lite, model=Managing)
    norms = []
    for _ in range(3):
        lite.backward(model.fresh_loss(*share(lite)))
        norms.append(model.clip())
        optimizer.step()
    return norms, lite.full_state_dict(model)


@same.add
def loading_the_original_and_a_part(lite):
    torch.manual_seed(3)
    other = Net()
    torch.manual_seed(0)
    net = Net()
    model, optimizer = lite.setup(net, sgd(net))
    model(X)
    net.load_state_dict(other.state_dict())
    net.blocks[0].load_state_dict(net.blocks[1].state_dict())
    model.to("cpu").float()
    return steps(lite, model, optimizer)


@same.add
def hooks_that_are_not_linear_and_are_removed(lite):
    torch.manual_seed(0)
    net = Net()
    early = net.stem.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model, optimizer = lite.setup(net, sgd(net))
    late = model.blocks[0].linear.weight.register_hook(torch.sign)
    seen = []
    if lite.global_rank == 0:
        model.head.weight.register_hook(lambda gradient: seen.append(gradient.shape))
    steps(lite, model, optimizer)
    early.remove()
    late.remove()
    weights = steps(lite, model, optimizer)
    assert seen == ([(2, 7)] * 4 if lite.global_rank == 0 else [])
    return weights


@same.add
def a_hook_that_only_acts_later_sees_the_mean_of_each_backward(lite):
    def clip(gradient):
        seen.append(gradient.clone())
        return gradient.clamp(-0.01, 0.01) if len(seen) > 12 else None

    seen = []
    model, optimizer = prepare(lite, model=Odd)
    for parameter in model.parameters():
        if parameter.ndim == 0 or parameter.shape == (7, 5):
            parameter.register_hook(clip)
    for _ in range(3):
        with lite.no_backward_sync(model):
            backward(lite, model)
        steps(lite, model, optimizer, 1)
    return sorted(gradient.sum().item() for gradient in seen), lite.full_state_dict(model)


def mixture_for(lite):
    """Each of 3 ranks uses one expert, and none uses the last."""

    class Mixture(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(width, width) for _ in range(4)])

        def forward(self, x):
            ranks = range(3) if lite.world_size == 1 else [lite.global_rank]
            choices = torch.tensor(ranks).repeat(len(x) // len(ranks)).tolist()
            return torch.stack([self.experts[choice](row) for choice, row in zip(choices, x, strict=True)])

    return Mixture


@same.add
def a_plain_backward_through_experts_that_only_some_ranks_use(lite):
    model, optimizer = prepare(lite, adamw, with_block(mixture_for(lite)))
    x, y = share(lite)
    F.mse_loss(model(x), y).backward()
    assert model.blocks[0].experts[3].weight.grad is None
    optimizer.step()
    return lite.full_state_dict(model)


@same.add
def hooks_on_experts_that_only_some_ranks_use(lite):
    calls = []
    model, optimizer = prepare(lite, model=with_block(mixture_for(lite)))
    for index, expert in enumerate(model.blocks[0].experts):
        expert.weight.register_hook(lambda gradient, index=index: calls.append(index) or gradient.clamp(-0.01, 0.01))
    return steps(lite, model, optimizer), sorted(calls)


@same.add
def side_losses_with_and_without_the_output(lite):
    class Keeping(Block):
        def forward(self, x):
            output = super().forward(x)
            self.side = F.linear(output, self.linear.weight).square().mean() + self.linear.weight.square().sum()
            return output

    model, optimizer = prepare(lite, model=with_block(Keeping))
    x, y = share(lite)
    for main_weight, blocks in ((1, model.blocks), (None, model.blocks[:1]), (None, model.blocks)):
        main = F.mse_loss(model(x), y)
        side = sum(block.side for block in blocks) / 10
        lite.backward(side + main if main_weight else side)
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@same.add
def torchs_clipping_with_whole_parameters(lite):
    model, optimizer = prepare(lite, model=Odd)
    norms = []
    for options in ({}, {"foreach": True}, {"norm_type": float("inf")}, {"norm_type": 3, "error_if_nonfinite": True}):
        backward(lite, model)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2, **options).item())
        nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=options.get("foreach"))
        optimizer.step()
        optimizer.zero_grad()
    return norms, lite.full_state_dict(model)


@same.add
def optimizers_that_are_not_set_up(lite):
    results = []
    for options in ({}, {"foreach": True}, {"fused": True}):
        torch.manual_seed(0)
        net = Odd()
        optimizer = torch.optim.AdamW([*net.parameters()], 0.01, **options)
        model = lite.setup(net)
        for _ in range(2):
            with lite.no_backward_sync(model):
                backward(lite, model)
            optimizer.zero_grad()
            with lite.no_backward_sync(model):
                backward(lite, model)
            optimizer.step()
        results.append(lite.full_state_dict(model))
    return results


@same.add
def training_goes_on_after_an_exception_in_a_forward(lite):
    model, optimizer = prepare(lite)
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 4))
    model.stem.weight.data.mul_(2)
    return steps(lite, model, optimizer)


# Inside whole_weights


@same.add
def parameters_are_ordinary_and_copies_are_plain(lite):
    model, optimizer = prepare(lite)
    steps(lite, model, optimizer)
    with lite.whole_weights(model):
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        assert {type(block) for block in model.blocks} == {Block}
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(getattr(model, "module", model)))]
        safetensors.torch.save(model.state_dict())
    weights = steps(lite, model, optimizer)
    return weights, [duplicate(X).detach() for duplicate in copies]


@same.add
def every_kind_of_write_is_kept(lite):
    torch.manual_seed(0)
    net = Net()
    before_setup = net.stem.weight
    model, optimizer = lite.setup(net, sgd(net))
    after_setup = model.stem.bias
    with lite.whole_weights(model):
        assert model.stem.weight is before_setup
        before_setup.data = torch.linspace(-1, 1, 35).view(5, 7).T
        with lite.whole_weights(model), torch.no_grad():
            after_setup.mul_(3)
        model.blocks[0].linear.weight.data.clamp_(-0.1, 0.1)
        model.blocks[1].requires_grad_(False)
        model.head.weight.register_hook(lambda gradient: gradient * 2)
    return steps(lite, model, optimizer)


@same.add
def a_replaced_parameter_trains_on_and_the_old_one_keeps_its_values(lite):
    torch.manual_seed(0)
    model = lite.setup(Net())
    with lite.whole_weights(model):
        old = model.head.weight
        model.head.weight = nn.Parameter(torch.ones(2, 7))
        model.blocks[0].load_state_dict(copy.deepcopy(model.blocks[1].state_dict()), assign=True)
        optimizer = sgd(model)
    return steps(lite, model, lite.setup_optimizers(optimizer)), old.detach()


@same.add
def one_rank_alone_writes_and_evaluates(lite):
    model, optimizer = prepare(lite)
    with lite.whole_weights(model):
        if lite.is_global_zero:
            model.stem.weight.data[6] = 1
        if lite.global_rank == lite.world_size - 1:
            model(X)
            model.stem(X)
    return steps(lite, model, optimizer)


@same.add
def writes_before_an_exception_are_kept(lite):
    model, optimizer = prepare(lite)
    with pytest.raises(KeyError), lite.whole_weights(model):
        model.stem.weight.data.mul_(2)
        raise KeyError
    return steps(lite, model, optimizer)


@same.add
def pending_gradients_and_graphs_are_kept(lite):
    model, optimizer = prepare(lite, adamw, Odd)
    x, y = share(lite)
    backward(lite, model)
    with lite.no_backward_sync(model):
        backward(lite, model)
    loss = F.l1_loss(model(x), y)
    with lite.whole_weights(model):
        gradient = model.stem.weight.grad.clone()
        model.head.weight.grad.mul_(2)
    lite.backward(loss)
    optimizer.step()
    return gradient, lite.full_state_dict(model)


@same.add
def training_inside(lite):
    model, optimizer = prepare(lite, adamw)
    steps(lite, model, optimizer)
    with lite.whole_weights(model):
        train(lite, model, optimizer, lambda: lite.clip_gradients(model, optimizer, max_norm=0.1), epochs=1)
        steps(lite, model, torch.optim.Adafactor(model.parameters()))
        x, y = share(lite)
        F.mse_loss(model(x), y).backward()
    optimizer.step()
    return lite.full_state_dict(model)


@same.add
def a_new_layer_trains_as_a_whole_one(lite):
    torch.manual_seed(0)
    model = lite.setup(Net())
    with lite.whole_weights(model):
        model.blocks[1] = Block(7)
        model.blocks[0].linear = nn.Sequential(model.blocks[0].linear, nn.Linear(7, 7))
    return steps(lite, model, lite.setup_optimizers(sgd(model)))


@pytest.mark.parametrize("name", same)
def test_the_result_is_plain_pytorchs(name):
    """On 3 ranks the rows split unevenly, and one rank has none of the head's."""
    assert_close(same.results(name, "fsdp", 3), [same.functions[name](Plain())] * 3, 1e-5)


# Refusals


@checks.add
def shards_reach_no_file(lite):
    model, optimizer = prepare(lite, adamw)
    steps(lite, model, optimizer)
    for content in (model.state_dict(), model.module, model.blocks[0], model.stem, optimizer.state_dict()):
        with refused("whole_weights"):
            torch.save(content, io.BytesIO())
    with refused("whole_weights"):
        safetensors.torch.save(model.state_dict())
    for part in (model.module, model.blocks[0], model.stem):
        with refused("whole_weights"):
            copy.deepcopy(part)


@checks.add
def a_gradient_that_has_not_been_exchanged_is_not_clipped(lite):
    model, _ = prepare(lite)
    with lite.no_backward_sync(model):
        backward(lite, model)
    with refused(r"not been exchanged.*clip_gradients"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)


@checks.add
def shards_are_not_differentiated(lite):
    model, _ = prepare(lite)
    weight = model.blocks[0].linear.weight
    losses = (lambda: weight.norm(), lambda: weight[0].exp().sum(), lambda: (torch.ones(7) @ weight).sum())
    for loss in losses:
        with refused("'ddp'"):
            lite.backward(model(X).sum() + loss())
    with refused("'ddp'"):
        torch.autograd.grad(model(X).sum(), [weight], allow_unused=True)
    with refused("'ddp'"):
        lite.backward(model(X).sum(), inputs=[weight])


@checks.add
def replacing_or_converting_outside_is_refused(lite):
    changes = (
        lambda model: setattr(model.head, "weight", nn.Parameter(torch.ones(2, 7))),
        lambda model: model.blocks[0].load_state_dict(Block(7).state_dict(), assign=True),
        lambda model: model.double(),
    )
    for change in changes:
        model, _ = prepare(lite)
        with refused("'ddp'"):
            change(model)
            model(X)
    model, _ = prepare(lite)
    with refused("functional_call"):
        torch.func.functional_call(model, {"blocks.0.linear.bias": torch.zeros(7)}, X)


@checks.add
def what_cannot_be_kept_inside_leaves_the_weights_as_they_were(lite):
    model, optimizer = prepare(lite)
    before = lite.full_state_dict(model)
    changes = {
        r"shape \(2, 7\) to \(3, 7\)": lambda: setattr(model.head.weight, "data", torch.ones(3, 7)),
        "float32 to torch.float64": model.double,
        "tied to": lambda: setattr(model.blocks[1].linear, "weight", model.blocks[0].linear.weight),
    }
    for message, change in changes.items():
        with refused(message), lite.whole_weights(model):
            change()
        assert_close(lite.full_state_dict(model), before)
    steps(lite, model, optimizer)


@checks.add
def a_backward_does_not_cross_the_border_of_whole_weights(lite):
    model, _ = prepare(lite)
    with lite.whole_weights(model):
        loss = model(X).sum()
    with refused("both inside or both outside"):
        lite.backward(loss)
    loss = model(X).sum()
    with lite.whole_weights(model), refused("both inside or both outside"):
        lite.backward(loss)


@checks.add
def a_norm_is_complete_so_that_one_rank_may_log_it(lite):
    model, _ = prepare(lite)
    backward(lite, model)
    norms = [model.stem.weight.grad.norm(), nn.utils.clip_grad_norm_(model.parameters(), 1e3)]
    plain, _ = prepare(Plain())
    backward(Plain(), plain)
    if lite.is_global_zero:
        expected = [plain.stem.weight.grad.norm(), nn.utils.clip_grad_norm_(plain.parameters(), 1e3)]
        assert_close([norm.item() for norm in norms], [norm.item() for norm in expected], 1e-6)
        assert_close([norm.full_tensor() for norm in norms], expected, 1e-6)


@checks.add
def a_method_that_resizes_a_weight_is_refused_at_once(lite):
    class Growing(Net):
        def grow(self):
            self.head.weight.data = torch.ones(3, 7)

    model, optimizer = prepare(lite, model=Growing)
    with refused(r"head.weight.*\(3, 7\).*before `setup`"):
        model.grow()
    assert steps(lite, model, optimizer)["head.weight"].shape == (2, 7)


@checks.add
def a_dropped_model_is_freed(lite):
    torch.manual_seed(0)
    net = Net()
    net.stem.weight.register_hook(lambda gradient: gradient * 2)
    model, optimizer = lite.setup(net, sgd(net))
    steps(lite, model, optimizer)
    with lite.whole_weights(model):
        pass
    alive = weakref.ref(net.stem.weight.detach().to_local().untyped_storage())
    assert alive() is not None
    del net, model, optimizer
    gc.collect()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", checks)
def test_on_two_ranks(name):
    checks.results(name, "fsdp")


def test_a_read_on_one_rank_alone_names_whole_weights():
    def run(lite):
        model, _ = prepare(lite)
        if lite.is_global_zero:
            model.stem.weight.max()
        lite.barrier()

    with pytest.raises(CollectiveError, match=r"rank 0: `max` on stem.weight.*whole_weights"):
        on_ranks(run, strategy="fsdp")


def test_a_write_on_one_rank_alone_is_caught():
    def run(lite):
        model, optimizer = prepare(lite)
        if lite.is_global_zero:
            model.stem.weight.data.mul_(2)
        steps(lite, model, optimizer)

    with pytest.raises(CollectiveError, match="writes outside `whole_weights`"):
        on_ranks(run, strategy="fsdp")


def test_a_forward_that_writes_its_own_data_into_a_weight_is_caught():
    class Remembering(Block):
        def forward(self, x):
            self.linear.bias.data.copy_(x.mean(0))
            return super().forward(x)

    with pytest.raises(CollectiveError, match=r"blocks.\d.linear.bias, as written in forward"):
        on_ranks(lambda lite: steps(lite, *prepare(lite, model=with_block(Remembering))), strategy="fsdp")


def test_copies_of_the_model_that_drift_apart_are_caught():
    def run(lite):
        model, optimizer = prepare(lite)
        model.stem.weight.data.add_(lite.global_rank)
        steps(lite, model, optimizer)

    with pytest.raises(CollectiveError, match=r"stem.weight\[0:7\]"):
        on_ranks(run, strategy=FSDPStrategy(device_mesh=(2, 1)))


def test_whole_weights_with_every_option(tmp_path):
    """The copy must not recompute with the original's weights, and a save inside must open outside."""

    def script(lite):
        # One gradient here is 4e-6. With an eps of that size, AdamW would turn its rounding into a part of a step.
        model, optimizer = prepare(lite, lambda net: torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3))
        steps(lite, model, optimizer)
        with lite.whole_weights(model):
            duplicate = copy.deepcopy(model)
            model.blocks[0].linear.weight.data.mul_(0.5)
            if not isinstance(lite, Plain):
                lite.save({"model": model, "optimizer": optimizer}, tmp_path / "c", sharded=True)
        if not isinstance(lite, Plain):
            steps(lite, model, optimizer)
            lite.load(tmp_path / "c", {"model": model, "optimizer": optimizer})
        return steps(lite, model, optimizer), duplicate(X).detach()

    options = {"cpu_offload": True, "activation_checkpointing_policy": Block, "sharding_strategy": "SHARD_GRAD_OP"}
    assert_close(on_ranks(script, strategy=FSDPStrategy(**options)), [script(Plain())] * 2, 1e-6)

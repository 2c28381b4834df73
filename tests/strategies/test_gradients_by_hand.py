"""Scripts that keep, change or read `.grad` themselves, where its memory could be a bucket's or another rank's."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lite import MisconfigurationException
from lite.strategies import DDPStrategy
from lite.strategies.ddp.adapter import swap_memory
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, dataset, loader, prepare, train
from tests.support import Cases, assert_close, on_ranks

# Under ddp, a gradient that the script keeps

kept = Cases()


def keeping(lite, keep, backward=None, model=None, clears_late=False):
    """All the gradients that were kept on the way, and the weights."""
    model, optimizer = prepare(lite, model=model)
    history = []
    for x, y in loader(lite, samples=72):
        loss = F.mse_loss(model(x), y)
        if clears_late:
            history.append([keep(weight.grad) for weight in model.parameters() if weight.grad is not None])
            optimizer.zero_grad()
        (backward or lite.backward)(loss)
        optimizer.step()
        if not clears_late:
            history.append(keep(model.head.weight.grad))
            optimizer.zero_grad()
    return history, lite.full_state_dict(model)


@kept.add
def the_tensor_itself(lite):
    return keeping(lite, lambda gradient: gradient)


@kept.add
def a_view_of_it(lite):
    return keeping(lite, lambda gradient: gradient.detach().view(-1)[1:])


@kept.add
def between_forward_and_backward(lite):
    return keeping(lite, lambda gradient: gradient.data, clears_late=True)


@kept.add
def with_a_plain_backward(lite):
    return keeping(lite, lambda gradient: gradient.cpu(), torch.Tensor.backward)


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(self.head, self.blocks[1](self.blocks[0](self.stem(x))), use_reentrant=True)


@kept.add
def with_a_reentrant_checkpoint(lite):
    return keeping(lite, lambda gradient: gradient, model=Checkpointed)


@kept.add
def on_one_rank_only(lite):
    history, weights = keeping(lite, lambda gradient: gradient if lite.is_global_zero else None)
    return lite.broadcast(history), weights


@kept.add
def while_it_is_added_to(lite):
    model, _ = prepare(lite)
    for x, y in loader(lite):
        before = model.head.bias.grad
        lite.backward(F.mse_loss(model(x), y))
    return before


@kept.add
def while_it_is_cleared_in_place(lite):
    model, _ = prepare(lite)
    for step, (x, y) in enumerate(loader(lite)):
        model.zero_grad(set_to_none=False)
        lite.backward(F.mse_loss(model(x), y))
        if not step:
            first = [weight.grad for weight in model.parameters()]
    return first


def searching():
    return DDPStrategy(find_unused_parameters=True, bucket_cap_mb=1e-4, gradient_as_bucket_view=True)


@pytest.mark.skipif(swap_memory is None, reason="this torch cannot move a bucket's memory")
def test_gradients_that_are_kept_in_buckets_keep_their_values():
    def run(lite):
        return [case(lite) for case in kept.functions.values()]

    assert_close(on_ranks(run, strategy=DDPStrategy(gradient_as_bucket_view=True)), [run(Plain())] * 2, 1e-5)


@pytest.mark.skipif(swap_memory is None, reason="this torch cannot move a bucket's memory")
def test_large_gradients_take_the_buckets_memory_and_free_it():
    def run(lite):
        net = nn.Linear(256, 256)
        model = lite.setup(net)
        for _ in range(3):
            lite.backward(model(torch.ones(256)).sum())
            memory = weakref.ref(net.weight.grad.untyped_storage())
            assert net.bias.grad.untyped_storage() is memory()
            model.zero_grad()
            assert memory() is None
        loss = model(torch.ones(256)).sum()
        del model
        loss.backward()
        return net.bias.grad.sum().item()

    assert on_ranks(run) == [256, 256]


@pytest.mark.parametrize("name", kept)
def test_a_kept_gradient_keeps_its_values(name):
    assert_close(kept.results(name), [kept.functions[name](Plain())] * 2, 1e-5)


@pytest.mark.skipif(swap_memory is None, reason="this torch cannot move a bucket's memory")
@pytest.mark.parametrize("name", ["the_tensor_itself", "between_forward_and_backward"])
def test_a_kept_gradient_keeps_its_values_when_ddp_searches_for_unused_parameters(name):
    assert_close(on_ranks(kept.functions[name], strategy=searching()), [kept.functions[name](Plain())] * 2, 1e-5)


# Under ddp_sharded, a gradient that another rank owns


def scale_and_mask(weight):
    weight.grad *= 0.5
    weight.grad.data.div_(2).add_(weight.data, alpha=0.1)
    weight.grad[0] = 0
    weight.grad[weight.grad.abs() > 0.02] *= 0.1


def assign(weight):
    centered = weight.grad - weight.grad.mean(dim=tuple(range(weight.grad.dim())), keepdim=True)
    weight.grad = (centered.double() / (weight.grad.norm() + 1)).to(weight.dtype)


def assign_data(weight):
    weight.grad.data = torch.where(weight.grad.isfinite(), weight.grad.data.tanh(), torch.zeros_like(weight.grad))


def write_through_functions(weight):
    torch.clamp(weight.grad, -0.05, 0.05, out=weight.grad)
    nn.utils.clip_grad_norm_(weight, 0.05)
    nn.utils.clip_grad_value_(weight, 0.01)


def edit_each(edit):
    def run(lite):
        model, optimizer = prepare(lite)
        return train(lite, model, optimizer, lambda: [edit(weight) for weight in model.parameters()], epochs=1)

    return run


edits = Cases(
    {edit.__name__: edit_each(edit) for edit in (scale_and_mask, assign, assign_data, write_through_functions)}
)


@edits.add
def all_at_once(lite):
    model, optimizer = prepare(lite)

    def normalize():
        gradients = [weight.grad for weight in model.parameters()]
        torch._foreach_div_(gradients, torch._foreach_add(torch._foreach_norm(gradients), 1.0))
        model.to("cpu")

    def clear():
        optimizer.zero_grad(set_to_none=False)

    return train(lite, model, optimizer, normalize, epochs=1), train(lite, model, optimizer, clear, epochs=1)


@edits.add
def in_a_closure(lite):
    model, optimizer = prepare(lite)
    for x, y in loader(lite):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            lite.backward(loss)
            for weight in model.parameters():
                weight.grad.mul_(0.5)
            return loss

        optimizer.step(closure)
    return lite.full_state_dict(model)


@pytest.mark.parametrize("name", edits)
def test_work_on_each_gradient_by_itself_is_right(name):
    assert_close(edits.results(name, "ddp_sharded"), [edits.functions[name](Plain())] * 2, 1e-5)


def total_norm(weights):
    return torch.stack([weight.grad.norm() for weight in weights]).norm()


ESCAPES = {
    "item": lambda weights: total_norm(weights).item(),
    "if": lambda weights: bool(total_norm(weights) > 1),
    "print": lambda weights: str(total_norm(weights)),
    "format": lambda weights: f"{total_norm(weights):.3f}",
    "torch's norm": lambda weights: float(nn.utils.get_total_norm([weight.grad for weight in weights])),
    "list": lambda weights: torch.tensor([weight.grad.norm() for weight in weights]),
    "numpy": lambda weights: [weight.grad.cpu().numpy() for weight in weights],
    "count": lambda weights: [len(weight.grad[weight.grad > 0]) for weight in weights],
    "sum": lambda weights: [torch.zeros(()).add_(weight.grad.sum()) for weight in weights],
    "clipping": lambda weights: [weight.grad.div_(total_norm(weights)) for weight in weights],
    "update": lambda weights: [weight.data.clone().sub_(weight.grad) for weight in weights],
    "data": lambda weights: [setattr(weight.detach(), "data", weight.data - weight.grad) for weight in weights],
    "collective": lambda weights: dist.all_reduce(total_norm(weights)),
}


def test_a_value_from_another_ranks_gradient_is_refused():
    def is_refused(escape, weights):
        try:
            escape(weights)
        except MisconfigurationException as error:
            return "clip_gradients" in str(error) and "'ddp'" in str(error)
        return False

    def run(lite):
        model, optimizer = prepare(lite)
        weights = list(model.parameters())
        moments = {
            "backward": lambda: lite.backward(model.loss(*dataset(4)[:])),
            "clipping": lambda: lite.clip_gradients(model, optimizer, max_norm=1.0),
            "torch's clipping": lambda: nn.utils.clip_grad_norm_(weights, 1.0),
            "step": optimizer.step,
            "plain backward": lambda: (optimizer.zero_grad(), model.loss(*dataset(4)[:]).backward()),
        }
        missed = []
        for moment, action in moments.items():
            action()
            missed += [(moment, name) for name, escape in ESCAPES.items() if not is_refused(escape, weights)]
        return missed

    assert on_ranks(run, strategy="ddp_sharded") == [[], []]

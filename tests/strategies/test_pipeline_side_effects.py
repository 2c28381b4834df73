"""A block talks through its arguments and results. It may keep state for itself, and any other way out is refused."""

import contextvars
import functools

import pytest
import torch

from lite import MisconfigurationException
from tests.conformance.mesh_loops import prepare
from tests.conformance.mesh_models import logits_of, loss_of, tokens
from tests.strategies.test_pipeline import WIDTH, Block, Net, prepare_plainly, train, train_plainly
from tests.support import Cases, assert_close, on_ranks

PENALTIES = {}
SCALES = {}
DEPTH = 0
HIDDEN = contextvars.ContextVar("hidden")


def is_rare(hidden):
    """True for one batch of `ragged_batches`, which begins no window. Never for zeros."""
    return hidden.shape[:2] == (3, 5) and bool(hidden.abs().sum() > 0)


class WarmsUp(Block):
    """It keeps a count, a table that it extends on demand, and an activation that nothing uses."""

    calls = 0
    length = 0

    def forward(self, hidden):
        self.calls += self.training
        length = hidden.shape[1]
        if length > self.length:
            self.length = length
            self.table = torch.arange(length * 1.0 * WIDTH).sin().view(-1, WIDTH)
        self.latest = super().forward(hidden + self.table[:length])
        return self.latest * (1 - 1 / (1 + self.calls))


def with_logging_hooks():
    model = Net()
    sizes = []
    for layer in (*model.blocks, model.blocks[0].linear):
        layer.register_forward_hook(lambda layer, args, output: sizes.append(output.norm().item()))
    return model


class Appends(Block):
    def forward(self, hidden, earlier):
        output = super().forward(hidden + sum(earlier))
        earlier.append(output / 2)
        return output


class PassesAList(Net):
    def __init__(self):
        super().__init__(Appends)

    def body(self, hidden):
        earlier = []
        for block in self.blocks:
            hidden = block(hidden, earlier)
        return hidden


def trains_and_evaluates_as_one_process(build, lite):
    model, optimizer = prepare(lite, build)
    plain, plain_optimizer = prepare_plainly(build)
    assert_close(train(lite, model, optimizer), train_plainly(plain, plain_optimizer), 1e-5)
    with torch.no_grad():
        assert_close(logits_of(model, tokens()), logits_of(plain, tokens()), 1e-4)


RIGHT = {
    "state_of_its_own": functools.partial(Net, WarmsUp),
    "logging_hooks": with_logging_hooks,
    "a_list_among_the_arguments": PassesAList,
}
right = Cases({name: functools.partial(trains_and_evaluates_as_one_process, build) for name, build in RIGHT.items()})


@pytest.mark.parametrize("name", right)
def test_side_effects_that_follow_the_rule_are_right(name):
    right.results(name, "mesh:pipeline=3", 3)


class RarePenalty(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        if is_rare(hidden):
            HIDDEN.get().append(output.square().mean())
        return output


def with_hidden_penalties(model, batch):
    HIDDEN.set([])
    return loss_of(model, batch) + sum(HIDDEN.get())


class RarelyScales(Block):
    def forward(self, hidden):
        if is_rare(hidden):
            SCALES.setdefault("rare", hidden.detach().std())
        return super().forward(hidden) / SCALES.get("rare", 1)


def with_penalties(model, batch):
    PENALTIES.clear()
    return loss_of(model, batch) + sum(PENALTIES.get("all", []))


class Hides(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        HIDDEN.get().append(output)
        return output


def with_a_late_use_of_what_is_hidden(model, batch):
    """Only one batch uses it, which begins no window."""
    HIDDEN.set([])
    loss = loss_of(model, batch)
    return loss + HIDDEN.get()[0].mean() if batch.shape == (3, 6) else loss


def with_a_late_setting(model, batch):
    loss = loss_of(model, batch)
    model.blocks[0].dropout.p += 0.01
    return loss


class CountsAtItsEnd(Net):
    calls = 0

    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden, self.calls)
        self.calls += 1
        return hidden


def with_a_penalty_in_the_first_block():
    model = Net()
    model.blocks[0].linear.register_forward_hook(lambda layer, args, output: PENALTIES.update(all=[output.mean()]))
    return model


def with_the_first_blocks_count(model, batch):
    return loss_of(model, batch) / model.blocks[0].calls


class Centred(Net):
    """The first stage reads a buffer that only the last one updates."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def body(self, hidden):
        hidden = super().body(hidden - self.centre)
        self.centre.lerp_(hidden.detach().mean((0, 1)), 0.5)
        return hidden


def with_a_write_to_the_embedding(model, batch):
    loss = loss_of(model, batch)
    model.embedding.weight.data.clamp_(-1, 1)
    return loss


class CountsInItsClass(Block):
    depth = 0

    def forward(self, hidden):
        CountsInItsClass.depth += 1
        return super().forward(hidden) / self.depth


class CountsInAGlobal(Block):
    def forward(self, hidden):
        global DEPTH
        DEPTH += 1
        return super().forward(hidden) / DEPTH


class ScalesByAGlobal(Block):
    def forward(self, hidden):
        SCALES.setdefault("first", hidden.detach().std())
        return super().forward(hidden) / SCALES["first"]


def counting_in_a_closure():
    depth = 0

    class Counts(Block):
        def forward(self, hidden):
            nonlocal depth
            depth += 1
            return super().forward(hidden) / depth

    return Net(Counts)


def with_a_hook_on_a_tied_weight():
    model = Net()
    model.head.weight = model.embedding.weight
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


def with_a_write_in_the_second_window(model, batch):
    return with_a_write_to_the_embedding(model, batch) if batch.shape == (3, 6) else loss_of(model, batch)


REFUSED = {
    "rare_write": (Net, with_a_write_in_the_second_window, "writes to the weight embedding.weight"),
    "class_attribute": (functools.partial(Net, CountsInItsClass), loss_of, "class attribute CountsInItsClass.depth"),
    "global_number": (functools.partial(Net, CountsInAGlobal), loss_of, "changes the variable DEPTH of"),
    "global_dict": (functools.partial(Net, ScalesByAGlobal), loss_of, "changes the variable SCALES of"),
    "closure": (counting_in_a_closure, loss_of, "of Counts.forward's closure"),
    "hook_on_a_tied_weight": (with_a_hook_on_a_tied_weight, loss_of, "embedding.weight has a gradient hook"),
    "rare_penalty": (
        functools.partial(Net, RarePenalty),
        with_hidden_penalties,
        "blocks.3 computes but does not return",
    ),
    "rare_global": (functools.partial(Net, RarelyScales), loss_of, "changes the variable SCALES of"),
    "early_penalty": (with_a_penalty_in_the_first_block, with_penalties, "in or before blocks.0 is kept"),
    "hidden_place": (functools.partial(Net, Hides), with_a_late_use_of_what_is_hidden, "blocks.1 is kept"),
    "earlier_attribute": (functools.partial(Net, WarmsUp), with_the_first_blocks_count, "blocks.0.calls is needed"),
    "late_setting": (Net, with_a_late_setting, "blocks.0.dropout.p is changed after"),
    "late_count": (CountsAtItsEnd, loss_of, r"blocks.0 gets the arguments \{1: '1'\}, but got \{1: '0'\}"),
    "late_buffer": (Centred, loss_of, "blocks.0 needs the buffer centre"),
    "late_write": (Net, with_a_write_to_the_embedding, "writes to embedding.weight"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_way_between_stages_is_refused(name):
    build, step, cause = REFUSED[name]

    def run(lite):
        model, optimizer = prepare(lite, build)
        train(lite, model, optimizer, functools.partial(step, model))

    with pytest.raises(MisconfigurationException, match=f"cannot run as a pipeline: on rank [01], .*{cause}"):
        on_ranks(run, strategy="mesh:pipeline=2")

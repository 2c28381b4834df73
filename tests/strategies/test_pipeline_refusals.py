"""Models and loops that a pipeline cannot run end in an error that names the cause. Each one ends its job."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lite import CollectiveError, MisconfigurationException
from tests.conformance.mesh_loops import prepare
from tests.conformance.mesh_models import loss_of, qwen, tokens
from tests.strategies.test_pipeline import Block, Net, train
from tests.support import on_ranks


class SkipConnections(Net):
    def body(self, hidden):
        earlier = []
        for position, block in enumerate(self.blocks):
            hidden = block(hidden if position < 3 else hidden + earlier[0])
            earlier.append(hidden)
        return hidden


class SharesThroughADict(Block):
    def forward(self, hidden, state):
        return super().forward(hidden + state.setdefault("first", hidden))


class HiddenState(Net):
    """Each stage would silently take its own first block's input."""

    def __init__(self):
        super().__init__(SharesThroughADict)

    def body(self, hidden):
        state = _Bag()
        for block in self.blocks:
            hidden = block(hidden, state)
        return hidden


class _Bag:
    def setdefault(self, name, value):
        return vars(self).setdefault(name, value)


class KeepsASideLoss(Block):
    side_loss = 0.0

    def forward(self, hidden):
        output = super().forward(hidden)
        self.side_loss = output.square().mean()
        return output


class Looped(Net):
    def body(self, hidden):
        return super().body(super().body(hidden))


class BranchesOnValues(Net):
    def body(self, hidden):
        return super().body(hidden if hidden.mean() > 0 else -hidden)


class Reentrant(Net):
    def body(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return hidden


def with_side_losses(model, batch):
    return loss_of(model, batch) + sum(block.side_loss for block in model.blocks)


REFUSED = {
    "skip_connections": (SkipConnections, loss_of, "blocks.3 needs the output of blocks.0"),
    "hidden_state": (HiddenState, loss_of, "blocks.3 needs the output of embedding"),
    "side_losses": (functools.partial(Net, KeepsASideLoss), with_side_losses, "blocks.0.side_loss is needed"),
    "looped": (Looped, loss_of, "blocks.0 is on stage 0, but is called during stage 1"),
    "branch": (BranchesOnValues, loss_of, "reads values that depend on the output of embedding"),
    "reentrant": (Reentrant, loss_of, "use_reentrant=False"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_cut_is_refused(name):
    build, step, cause = REFUSED[name]

    def run(lite):
        model, optimizer = prepare(lite, build)
        train(lite, model, optimizer, functools.partial(step, model))

    with pytest.raises(MisconfigurationException, match=f"cannot run as a pipeline: on rank 1, .*{cause}"):
        on_ranks(run, strategy="mesh:pipeline=2")


def test_stages_with_different_batches_are_refused():
    def run(lite):
        model, _ = prepare(lite, Net)
        for window in lite.accumulate([tokens().roll(lite.global_rank, 0)]):
            lite.forward_backward(window, functools.partial(loss_of, model))

    with pytest.raises(CollectiveError, match="another batch than the pipeline stage before it"):
        on_ranks(run, strategy="mesh:pipeline=2")


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_stage_that_skips_a_window_is_an_error(skipped, monkeypatch):
    monkeypatch.setenv("_LITE_CLOCK_SCALE", "0.2")

    def run(lite):
        model, _ = prepare(lite, Net)
        for position, window in enumerate(lite.accumulate([tokens()] * 2)):
            if lite.is_global_zero or position != skipped:
                lite.forward_backward(window, functools.partial(loss_of, model))
        lite.barrier()

    with pytest.raises(CollectiveError, match=r"(?s)in different calls.*forward_backward"):
        on_ranks(run, strategy="mesh:pipeline=2")


def test_the_replica_check_compares_a_weight_that_is_tied_across_stages():
    def run(lite):
        model, optimizer = prepare(lite, qwen)
        with torch.no_grad():
            model.lm_head.weight.add_(lite.global_rank)
        train(lite, model, optimizer)

    with pytest.raises(CollectiveError, match=r"differ in the weight `model\.embed_tokens\.weight`"):
        on_ranks(run, strategy="mesh:pipeline=2")

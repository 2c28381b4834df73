"""A script that calls a language model's trunk, and computes the loss from the output layer by itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from lite.strategies import MeshStrategy
from tests.support import Cases, assert_close, on_ranks
from tests.test_keep_logits import build


def summed(hidden, weight, labels):
    return F.cross_entropy(hidden @ weight.T, labels, reduction="sum")


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight, labels):
        context.save_for_backward(hidden, weight, labels)
        return summed(hidden, weight, labels)

    @staticmethod
    def backward(context, scale):
        hidden, weight, labels = context.saved_tensors
        errors = scale * (F.linear(hidden, weight).softmax(-1) - F.one_hot(labels, len(weight)))
        return errors @ weight, errors.T @ hidden, None


CHUNK_LOSSES = {
    "the weight": lambda head, hidden, labels: summed(hidden, head.weight, labels),
    "the layer": lambda head, hidden, labels: F.cross_entropy(head(hidden), labels, reduction="sum"),
    "recomputed": lambda head, hidden, labels: checkpoint(summed, hidden, head.weight, labels, use_reentrant=False),
    "a function of autograd": lambda head, hidden, labels: Fused.apply(hidden, head.weight, labels),
}


def chunked_loss(model, tokens, chunk_loss, chunks):
    hidden = model.model(tokens).last_hidden_state[:, :-1].flatten(0, 1)
    labels = tokens[:, 1:].flatten()
    parts = zip(hidden.chunk(chunks), labels.chunk(chunks), strict=True)
    return sum(chunk_loss(model.lm_head, *part) for part in parts) / len(labels)


class WithItsLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, *args):
        return chunked_loss(self.inner, *args)


def trained(lite, chunk_loss, is_inside=False):
    model = WithItsLoss(build()) if is_inside else build(tie_word_embeddings=chunk_loss is CHUNK_LOSSES["the weight"])
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    loss_of = model if is_inside else lambda *args: chunked_loss(model, *args)
    data = torch.randint(1, 100, (16, 7), generator=torch.Generator().manual_seed(0))
    for window in lite.accumulate(lite.setup_dataloaders(DataLoader(data, 2)), samples=8):
        for tokens in window:
            lite.backward(loss_of(tokens, chunk_loss, 2 + lite.data_parallel_rank))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return loss_of(data, chunk_loss, 2), lite.full_state_dict(model)


cases = Cases({name: lambda lite, loss=loss: trained(lite, loss) for name, loss in CHUNK_LOSSES.items()})
cases.functions["inside a forward"] = lambda lite: trained(lite, CHUNK_LOSSES["recomputed"], is_inside=True)


def tensor():
    return MeshStrategy(tensor=2)


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize(
    ("strategy", "devices"), [("fsdp", 2), (tensor, 2), pytest.param(tensor, 4, marks=pytest.mark.slow)]
)
def test_it_trains_one_processs_weights(name, strategy, devices):
    expected = cases.functions[name](LightningLite("cpu"))
    assert_close(cases.results(name, strategy, devices), [expected] * devices, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["the layer", "recomputed"])
def test_under_a_mixed_precision(name):
    expected = cases.functions[name](LightningLite("cpu"))
    assert_close(cases.results(name, "fsdp", precision="bf16-mixed"), [expected] * 2, 1e-2)


@pytest.mark.slow
def test_a_write_to_the_output_weight_is_kept_or_refused():
    def run(lite):
        model = lite.setup(build())
        tokens = torch.ones(1, 3, dtype=torch.long)
        model.model(tokens)
        with torch.no_grad():
            model.lm_head.weight.fill_(2)
        assert lite.full_state_dict(model)["lm_head.weight"].eq(2).all()
        model.model(tokens)
        with torch.no_grad(), pytest.raises(MisconfigurationException, match="wrote to a view of lm_head"):
            model.lm_head.weight[0].zero_()
            model(tokens)

    on_ranks(run, strategy=tensor())

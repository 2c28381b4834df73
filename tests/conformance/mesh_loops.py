"""One loop for all of `mesh_models`, under Lite and in plain PyTorch."""

import functools

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.mesh_models import loss_of, qwen, tokens


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def prepare(lite, build, make_optimizer=sgd):
    torch.manual_seed(0)
    model = build()
    return lite.setup(model, make_optimizer([weight for weight in model.parameters() if weight.requires_grad]))


def train(lite, model, optimizer, after_step=None, loader=None, in_one_call=False):
    """One pass. Returns the weights and the norms of the gradients."""
    loader = loader or lite.setup_dataloaders(DataLoader(tokens(), 2))
    norms = []
    for window in lite.accumulate(loader, samples=8):
        if in_one_call:
            lite.forward_backward(window, functools.partial(loss_of, model))
        else:
            for batch in window:
                lite.backward(loss_of(model, batch))
        norms.append(lite.clip_gradients(model, optimizer, max_norm=0.5))
        optimizer.step()
        optimizer.zero_grad()
        if after_step is not None:
            after_step()
    return dict(lite.full_state_dict(model)), torch.stack(norms)


def muon(parameters):
    return torch.optim.Muon([weight for weight in parameters if weight.ndim == 2], lr=1e-3)


def train_plainly(build, make_optimizer=sgd, data=None):
    """What `train` must give, from plain PyTorch in one process."""
    torch.manual_seed(0)
    model = build()
    optimizer = make_optimizer([weight for weight in model.parameters() if weight.requires_grad])
    norms = []
    for batch in (tokens() if data is None else data).split(8):
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict()), torch.stack(norms)


def trained(build, lite):
    return train(lite, *prepare(lite, build))


def adamw(parameters):
    matrices = [weight for weight in parameters if weight.ndim > 1]
    others = [weight for weight in parameters if weight.ndim <= 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=1e-2, eps=1e-3)


def run_from(lite, source, target, dropout=0.0):
    """Go on from the checkpoint `source`, or else start, and save both forms to `target` after the first step."""
    model, optimizer = prepare(lite, functools.partial(qwen, attention_dropout=dropout), adamw)
    loader = lite.setup_dataloaders(DataLoader(tokens(), 2))
    state = {"model": model, "optimizer": optimizer, "data": loader}
    if source is not None:
        lite.load(source, state)
    targets = [] if target is None else [target]

    def save_once():
        if targets:
            lite.save(state, target / "shards", sharded=True)
            lite.save(state, targets.pop() / "whole.pt", sharded=False)

    return train(lite, model, optimizer, save_once, loader, in_one_call=True)[0]

"""The loop that wrote the checkpoints in `stored-loops-*.tar.xz`, and that resumes from them."""

import torch
from torch.utils.data import DataLoader, IterableDataset

from lite import LightningLite

#: Each kind was saved in mid-epoch, after an epoch's last step, between epochs, and in the second epoch.
SAVES = (2, 4, 5, 6)
KINDS = ("plain", "peek", "workers", "stream", "own generator", "set_epoch", "reproducible")


class Shuffled(IterableDataset):
    def __iter__(self):
        yield from torch.randperm(8).tolist()


def train(kind, folder, resume=None):
    """For each save, the batches that were trained on after it."""
    lite = LightningLite("cpu", **({"reproducible": True} if kind == "reproducible" else {}))
    lite.seed_everything(0 if resume is None else 1)
    generator = torch.Generator().manual_seed(2) if kind == "own generator" else None
    plain = DataLoader(range(8), 2, shuffle=True, num_workers=int(kind == "workers"), generator=generator)
    loader, val = lite.setup_dataloaders(DataLoader(Shuffled(), 2) if kind == "stream" else plain, DataLoader(range(2)))
    state = {"loader": loader, "val": val, "epoch": 0, "saves": 0}
    after = {resume: []}

    def save():
        state["saves"] += 1
        if resume is None and state["saves"] in SAVES:
            lite.save(state, folder / str(state["saves"]))
            after[state["saves"]] = []

    if resume is not None:
        lite.load(folder / str(resume), state)
    if kind == "peek":
        next(iter(loader))
    while state["epoch"] < 2:
        if kind == "set_epoch":
            loader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            lite.backward(torch.ones(1, requires_grad=True).sum())
            for batches in after.values():
                batches.append(batch.tolist())
            save()
        state["epoch"] += 1
        save()
    return after

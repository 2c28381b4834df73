"""Loops composed at random from parts. However one is spelled, it trains the same weights, and resumes exactly."""

import random
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from lite import LightningLite, seed_everything
from tests.support import assert_close, on_ranks

EPOCHS = 3
SAMPLES = 14
BATCH = 4
STEPS_PER_EPOCH = 4
PARTS = {
    "form": ["for", "named", "next", "next at the bottom", "endless", "windows", "bar", "windows of a bar", "zip"],
    "prologue": [None, "peek", "kept peek", "peek before the load", "statistics", "baseline", "draws"],
    "validates": [None, "each epoch", "before each epoch", "after the step", "before the step", "after the save"],
    "validation": ["whole", "short", "short and kept", "with gradients", "on the training data", "twice"],
    "peeks_each_epoch": [False, False, True],
    "saves": ["after the step", "before the step", "each epoch", "after a break"],
    "order": ["shuffled", "own generator", "set_epoch"],
    "augments": [False, True],
    "workers": [0] * 7 + [2],
    "logs": [False, True],
    "streams": [False, False, True],
}


@dataclass(frozen=True)
class Spelling:
    form: str = "for"
    prologue: str | None = None
    validates: str | None = None
    validation: str = "whole"
    peeks_each_epoch: bool = False
    saves: str = "after the step"
    order: str = "shuffled"
    augments: bool = False
    workers: int = 0
    logs: bool = False
    streams: bool = False
    #: Whether the model and the loop draw random numbers.
    draws: bool = True
    #: The step after which the run that is resumed was saved.
    stop: int = 2

    @property
    def validates_inside_step(self):
        """Whether a validation may come between a batch and its update."""
        follows_early_save = self.validates == "after the save" and self.saves in ("before the step", "after a break")
        return self.validates == "before the step" or follows_early_save or self.form == "next at the bottom"


def spelling(seed):
    draw = random.Random(seed)
    chosen = Spelling(**{part: draw.choice(options) for part, options in PARTS.items()}, stop=draw.randint(1, 9))
    if chosen.form == "zip":  # a stream's last batches are shared out in another way than a sampler's
        return replace(chosen, streams=False)
    if chosen.streams:  # they have no sampler, and workers would each read all of one
        return replace(chosen, order="shuffled", workers=0)
    return chosen


class Samples(Dataset):
    def __init__(self, size, augments):
        self.size, self.augments = size, augments

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand(), torch.rand(()).item()] if self.augments else [0.5, 1, -1]
        return torch.tensor([index / self.size, *noise])


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in torch.randperm(len(self.samples)).tolist())


class Stop(Exception):
    pass


class Script:
    """Runs one spelling. Without `lite`, it is plain PyTorch."""

    def __init__(self, lite, how, path=None, resumes=False):
        self.lite, self.how, self.path, self.resumes = lite, how, path, resumes
        seed_everything(9 if resumes else 0, workers=False)
        generator = torch.Generator().manual_seed(1) if how.order == "own generator" else None
        size = BATCH // (lite.world_size if lite else 1)
        self.train, self.other, self.val = (
            DataLoader(Samples(count, how.augments), size, shuffle=True, generator=generator, num_workers=workers)
            for count, workers in [(SAMPLES, how.workers), (SAMPLES, 0), (12, 0)]
        )
        if how.streams:
            self.train = DataLoader(Stream(self.train.dataset), size)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5 * how.draws), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.5)
        if lite is not None:
            self.model, self.optimizer = lite.setup(self.model, self.optimizer)
            self.train, self.other, self.val = lite.setup_dataloaders(self.train, self.other, self.val)
        self.state = {"model": self.model, "optimizer": self.optimizer, "train": self.train, "other": self.other}
        self.state |= {"epoch": 0, "steps": 0}
        self.kept = []
        self.has_saved = path is None or resumes

    def run(self):
        how = self.how
        if how.prologue == "peek before the load":
            next(iter(self.train))
        if self.resumes:
            self.lite.load(self.path, self.state)
            # At the bottom of the loop, `next` may have ended the epoch before the script has counted that.
            if how.form == "next at the bottom":
                self.state["epoch"] = self.state["steps"] // STEPS_PER_EPOCH
        self.prologue()
        try:
            self.endless_loop() if how.form == "endless" else self.loop_over_epochs()
        except Stop:
            self.lite.save(self.state, self.path)
        self.kept.clear()  # workers end slowly if the garbage collector has to end them
        return [parameter.detach().clone() for parameter in self.model.parameters()]

    def prologue(self):
        prologue = self.how.prologue
        if prologue == "peek":
            next(iter(self.train))
        elif prologue == "kept peek":
            self.kept.append(iter(self.train))
            next(self.kept[-1])
        elif prologue == "statistics":
            assert len(list(self.train)) == STEPS_PER_EPOCH
        elif prologue == "baseline":
            self.validate()
        elif prologue == "draws" and self.resumes and self.state["steps"] % STEPS_PER_EPOCH > 1:
            torch.rand(3), random.random()

    def loop_over_epochs(self):
        while self.state["epoch"] < EPOCHS:
            self.at("before each epoch")
            if self.how.order == "set_epoch":
                self.train.sampler.set_epoch(self.state["epoch"])
            if self.how.peeks_each_epoch:
                next(iter(self.train))
            self.one_epoch()
            self.state["epoch"] += 1
            self.at("each epoch")

    def one_epoch(self):
        form = self.how.form
        if form == "named":
            self.kept.append(enumerate(self.train))
            for _, batch in self.kept[-1]:
                self.step([batch])
        elif form == "next":
            batches = iter(self.train)
            while (batch := next(batches, None)) is not None:
                self.step([batch])
        elif form == "next at the bottom":
            batches = iter(self.train)
            batch = next(batches, None)
            while batch is not None:
                self.at("before the step")
                self.update([batch])
                batch = next(batches, None)
                self.at("after the step")
        elif form == "zip":
            for batch, other in zip(self.train, self.other, strict=False):
                self.step([batch + other])
        else:
            batches = tqdm(self.train, disable=True) if "bar" in form else self.train
            for window in self.lite.accumulate(batches) if "windows" in form else ([batch] for batch in batches):
                self.step(window)

    def endless_loop(self):
        def forever():
            while True:
                yield from self.train

        batches = forever()
        while self.state["steps"] < EPOCHS * STEPS_PER_EPOCH:
            self.step([next(batches)])
            if self.state["steps"] % STEPS_PER_EPOCH == 0:
                self.at("each epoch")

    def step(self, window):
        self.at("before the step")
        self.update(window)
        self.at("after the step")

    def update(self, window):
        for batch in window:
            loss = self.loss(batch)
            if self.how.logs and self.lite is not None:
                assert self.lite.all_reduce(loss.detach()) >= 0
            self.lite.backward(loss) if self.lite else loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["steps"] += 1

    def loss(self, batch):
        scale = 1 + random.random() + np.random.rand() if self.how.draws else 1
        return scale * (self.model(batch) - batch[:, :1]).square().mean()

    def at(self, place):
        """Whatever the script does at this place besides training."""
        how = self.how
        if how.validates == place:
            self.validate()
        saves_here = how.saves == place or (how.saves == "after a break" and place == "before the step")
        if saves_here and not self.has_saved and self.state["steps"] >= min(how.stop, 8):
            self.has_saved = True
            if how.saves == "after a break":
                raise Stop
            self.lite.save(self.state, self.path)
        if saves_here and how.validates == "after the save":
            self.validate()

    def validate(self):
        kind = self.how.validation
        with torch.set_grad_enabled(kind == "with gradients"):
            for _ in range(2 if kind == "twice" else 1):
                batches = iter(self.train if kind == "on the training data" else self.val)
                if kind == "short and kept":
                    self.kept.append(batches)
                if kind.startswith("short"):
                    for batch in islice(batches, 1):
                        if not self.how.validates_inside_step:  # there, a short validation keeps its own draws
                            self.loss(batch)
                else:
                    losses = [self.loss(batch) for batch in batches]
                    assert len(losses) == (STEPS_PER_EPOCH if kind == "on the training data" else 3)


def check_resume(lite, how, path):
    straight = Script(lite, how).run()
    Script(lite, how, path).run()
    assert_close(Script(lite, how, path, resumes=True).run(), straight)
    return straight


def plainest(how):
    """The same training, spelled in the usual way, with nothing else around it."""
    order = "shuffled" if how.form == "endless" and how.order == "set_epoch" else how.order
    form = "zip" if how.form == "zip" else "for"
    return Spelling(form, order=order, augments=how.augments, workers=how.workers, streams=how.streams)


def trains_as_plainest(how):
    """Passes with gradients on over the training data are undone one at a time, and only if they draw nothing."""
    passes_before = how.peeks_each_epoch + ("peek" in str(how.prologue) or how.prologue == "statistics")
    with_gradients = how.validation == "with gradients" and how.validates == "before each epoch"
    return passes_before + with_gradients < 2 and not (how.prologue == "statistics" and how.augments)


def check_on_one_process(seed, path):
    how = spelling(seed)
    weights = check_resume(LightningLite("cpu"), how, path)
    usual = plainest(how)
    if trains_as_plainest(how):
        assert_close(weights, Script(LightningLite("cpu") if usual.order == "set_epoch" else None, usual).run())


def check_on_two_ranks(seeds, path, reproducible):
    spellings = [spelling(seed) for seed in seeds]

    def run(lite):
        weights = []
        for how in spellings:
            if not reproducible and lite.world_size > 1:
                straight = check_resume(lite, how, path)
                if trains_as_plainest(how):
                    assert_close(straight, Script(lite, plainest(how)).run())
            alike = how if reproducible else replace(how, draws=False, augments=False)
            weights.append(check_resume(lite, alike, path) if reproducible else Script(lite, alike).run())
        return weights

    alone = LightningLite("cpu", reproducible=reproducible).launch(run)
    for how, one, two in zip(spellings, alone, on_ranks(run, reproducible=reproducible)[1], strict=True):
        torch.testing.assert_close(two, one, msg=lambda message, how=how: f"{how}: {message}")


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 300))])
def test_a_spelling_trains_as_plain_pytorch_and_resumes_exactly(seed, tmp_path):
    check_on_one_process(seed, tmp_path / "saved")


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("seeds", [[0, 19, 24, 35], pytest.param(range(3, 40), marks=pytest.mark.slow)])
def test_two_ranks_train_as_one_and_resume_exactly(seeds, reproducible, tmp_path):
    check_on_two_ranks(seeds, tmp_path / "saved", reproducible)

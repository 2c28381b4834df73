"""A resume is exact whatever else the script does with its loaders.

Each script is run without a stop, and then once from each of its checkpoints.
"""

import itertools
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from lite import LightningLite, MisconfigurationException, seed_everything
from tests.support import on_ranks

EPOCHS = 2
#: In the usual loop these are in mid-epoch, after an epoch's last step (or window), and between epochs.
STOPS = (1, 2, 3, 4)


class Run:
    """A script's surroundings. It records each batch that is trained on, with the random numbers of that step."""

    def __init__(self, lite, folder, resume, own_generator):
        seed_everything(0 if resume is None else 5)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        self.lite, self.folder, self.resume = lite, folder, resume
        self.train, self.other, self.val = lite.setup_dataloaders(
            *(self.loader(size * lite.world_size, generator) for size in (6, 10, 4))
        )
        self.state = {"train": self.train, "other": self.other, "val": self.val, "epoch": 0, "steps": 0, "saves": 0}
        self.weight = torch.ones(1, requires_grad=True)
        self.log, self.saved_at = [], []

    @staticmethod
    def loader(size, generator):
        return DataLoader(range(size), 2, shuffle=True, generator=generator)

    def load(self):
        if self.resume is not None:
            self.lite.load(self.folder / str(self.resume), self.state)

    def save(self):
        self.state["saves"] += 1
        self.saved_at.append(len(self.log))
        if self.resume is None and self.state["saves"] in STOPS:
            self.lite.save(self.state, self.folder / str(self.state["saves"]))

    def epochs(self):
        while self.state["epoch"] < EPOCHS:
            yield self.state["epoch"]

    def end_epoch(self):
        self.state["epoch"] += 1
        self.save()

    def step(self, *batches):
        self.lite.backward(self.weight.sum())
        self.state["steps"] += 1
        self.log.append(
            ([batch.tolist() for batch in batches], self.train.epoch, torch.rand(()).item(), random.random())
        )

    def usual_loop(self, around=lambda loader: loader):
        for _ in self.epochs():
            for batch in around(self.train):
                self.step(batch)
                self.save()
            self.end_epoch()

    @torch.no_grad()
    def evaluate(self, loader):
        seen = torch.cat(list(loader))
        assert len(seen) == len(loader.dataset) // self.lite.world_size
        random.random()


SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def peek_after_the_load(run):
    run.load()
    next(iter(run.train))
    run.usual_loop()


@script
def peek_only_on_a_resume(run):
    run.load()
    if run.resume not in (None, 3):  # there the epoch has no batch left, and an empty pass ends it
        next(iter(run.train))
    run.usual_loop()


@script
def peek_before_the_load(run):
    next(iter(run.train))
    run.load()
    run.usual_loop()


@script
def peek_whose_iterator_is_kept(run):
    run.load()
    batches = iter(run.train)
    next(batches)
    run.usual_loop()


@script
def peek_inside_the_loop(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            with torch.no_grad():
                next(iter(run.train))
            run.step(batch)
            run.save()
        run.end_epoch()


@script
def peek_with_gradients_inside_the_loop(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            next(iter(run.train))
            run.step(batch)
            if run.state["steps"] > 1:  # only the second step shows which of the two passes trains
                run.save()
        run.end_epoch()


@script
def peek_with_gradients_now_and_then(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            if run.state["steps"] % 3 == 1:
                next(iter(run.train))
            run.step(batch)
            if run.state["steps"] > 1:  # from the first peek on
                run.save()
        run.end_epoch()


@script
def last_batch_is_passed_over(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            if run.state["steps"] == 2 * (run.state["epoch"] + 1):
                continue
            run.step(batch)
            run.save()
        run.end_epoch()


class Restarting:
    """An endless iterator that begins the next pass when one ends."""

    def __init__(self, loader):
        self.loader, self.batches = loader, iter(())

    def __next__(self):
        batch = next(self.batches, None)
        if batch is None:
            self.batches = iter(self.loader)
            return next(self)
        return batch


@script
def next_at_the_bottom_of_an_endless_loop(run):
    run.load()
    run.evaluate(run.val)
    batches = Restarting(run.train)
    batch = next(batches)
    while run.state["steps"] < 7:
        run.step(batch)
        batch = next(batches)
        run.save()


@script
def second_loader_that_restarts(run):
    run.load()
    others = Restarting(run.val)
    for _ in run.epochs():
        for batch in run.train:
            run.step(batch, next(others))
            run.save()
        run.end_epoch()


@script
def validation_before_the_loop(run):
    run.load()
    run.evaluate(run.val)
    run.usual_loop()


@script
def several_validations_before_the_loop(run):
    run.load()
    for loader in (run.val, run.other):
        run.evaluate(loader)
    run.usual_loop()


@script
def validation_before_the_loop_and_each_epoch(run):
    run.load()
    run.evaluate(run.val)
    for _ in run.epochs():
        run.evaluate(run.val)
        for batch in run.train:
            run.step(batch)
            run.save()
        run.end_epoch()


@script
def short_validation_inside_the_loop(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            run.step(batch)
            for held_out in run.val:
                run.log.append(held_out.tolist())
                break
            run.save()
        run.end_epoch()


@script
def evaluation_on_the_training_data(run):
    run.load()
    run.evaluate(run.train)
    for _ in run.epochs():
        for batch in run.train:
            run.step(batch)
            run.evaluate(run.train)
            run.save()
        run.end_epoch()


@script
def statistics_of_the_training_data(run):
    run.load()
    assert sum(len(batch) for batch in run.train) == 6
    run.usual_loop()


@script
def epochs_that_are_cut_short(run):
    run.load()
    for epoch in run.epochs():
        run.train.sampler.set_epoch(epoch)
        for number, batch in enumerate(run.train):
            if number == 2:
                break
            run.step(batch)
        run.end_epoch()


@script
def windows_that_are_cut_short(run):
    run.load()
    while run.state["steps"] < 8:
        for window in islice(run.lite.accumulate(run.train, 2), 1):
            for batch in window:
                run.step(batch)
        if run.state["steps"] > 2:  # by now the run has shown that it cuts its epochs short
            run.save()


@script
def zipped_loaders(run):
    run.load()
    for _ in run.epochs():
        for batches in zip(run.train, run.other, strict=False):
            run.step(*batches)
            run.save()
        run.end_epoch()


@script
def zipped_with_the_longer_first(run):
    run.load()
    for _ in run.epochs():
        for batches in zip(run.other, run.train, strict=False):
            run.step(*batches)
            run.save()
        run.end_epoch()


@script
def progress_bar_on_one_rank(run):
    run.load()
    next(iter(run.train))
    run.usual_loop(lambda loader: tqdm(loader, disable=True) if run.lite.is_global_zero else loader)


def forever(loader):
    while True:
        yield from loader


@script
def endless_generator_with_validation(run):
    batches = forever(run.train)
    run.load()
    run.evaluate(run.val)
    while run.state["steps"] < 7:
        if run.state["steps"] % 2:
            run.evaluate(run.val)
        run.step(next(batches))
        run.save()


@script
def noise_before_the_batch(run):
    batches = forever(run.train)
    run.load()
    while run.state["steps"] < 7:
        run.step(torch.rand(1), next(batches))
        run.save()


@script
def iterator_from_before_the_load(run):
    batches = iter(run.train)
    next(batches)
    run.load()
    while run.state["steps"] < 7:
        batch = next(batches, None)
        if batch is None:
            batches = iter(run.train)
        else:
            run.step(batch)
        run.save()


@script
def windows_after_a_peek(run):
    run.load()
    next(iter(run.train))
    run.evaluate(run.val)
    for _ in run.epochs():
        for window in run.lite.accumulate(run.train, 2):
            for batch in window:
                run.step(batch)
            run.save()
        run.end_epoch()


@script
def windows_behind_a_progress_bar(run):
    run.load()
    for _ in run.epochs():
        for window in run.lite.accumulate(tqdm(run.train, disable=True), 2):
            for batch in window:
                run.step(batch)
            run.save()
        run.end_epoch()


@script
def save_before_the_step(run):
    run.load()
    for _ in run.epochs():
        for batch in run.train:
            if run.state["steps"]:
                run.save()
            run.step(batch)
        run.state["epoch"] += 1


@script
def seed_for_each_epoch(run):
    run.load()
    run.evaluate(run.val)
    for epoch in run.epochs():
        seed_everything(epoch)
        for batch in run.train:
            run.step(batch)
            run.save()
        run.end_epoch()


@script
def set_epoch_after_a_peek(run):
    run.load()
    next(iter(run.train))
    for epoch in run.epochs():
        run.train.sampler.set_epoch(epoch)
        for batch in run.train:
            run.step(batch)
            run.save()
        run.end_epoch()


def play(name, lite, folder, resume, own_generator):
    run = Run(lite, folder, resume, own_generator)
    SCRIPTS[name](run)
    return run


def check_resumes(lite, name, folder, own_generator=False):
    straight = play(name, lite, folder, None, own_generator)
    assert straight.saved_at
    for stop in STOPS:
        if stop <= len(straight.saved_at):
            resumed = play(name, lite, folder, stop, own_generator)
            assert resumed.log == straight.log[straight.saved_at[stop - 1] :], (name, stop)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_resumed_script_goes_on_as_the_uninterrupted_one(name, own_generator, tmp_path):
    check_resumes(LightningLite("cpu"), name, tmp_path, own_generator)


@pytest.mark.parametrize(
    "name",
    [
        "peek_after_the_load",
        "peek_inside_the_loop",
        "validation_before_the_loop_and_each_epoch",
        "zipped_loaders",
    ],
)
def test_the_same_for_a_loop_without_backward(name, tmp_path):
    lite = LightningLite("cpu")
    lite.backward = lambda loss: None
    check_resumes(lite, name, tmp_path)


def test_the_same_on_two_ranks(tmp_path):
    names = [
        "progress_bar_on_one_rank",
        "evaluation_on_the_training_data",
        "zipped_loaders",
        "epochs_that_are_cut_short",
        "last_batch_is_passed_over",
    ]
    on_ranks(lambda lite: [check_resumes(lite, name, tmp_path) for name in names])


class Shuffled(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from torch.randperm(self.size).tolist()


@pytest.mark.parametrize("name", ["evaluation_on_the_training_data", "zipped_loaders", "save_before_the_step"])
def test_the_same_for_streams(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "loader", staticmethod(lambda size, generator: DataLoader(Shuffled(size), 2)))
    check_resumes(LightningLite("cpu"), name, tmp_path)


def reloaded(lite, loader):
    fresh = lite.setup_dataloaders(DataLoader(range(6)))
    fresh.load_state_dict(loader.state_dict())
    return fresh


def train_on(lite, batch):
    lite.backward(torch.ones(1, requires_grad=True).sum())
    return batch.item()


def test_a_peek_does_not_use_up_the_position_of_a_loop_without_backward():
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    seen = [batch.item() for batch in islice(loader, 4)]
    loader = reloaded(lite, loader)
    assert next(iter(loader)) == 4
    assert seen + [batch.item() for batch in loader] == list(range(6))
    assert len(list(loader)) == 6


@pytest.mark.parametrize("breaks_first", [False, True])
def test_a_run_that_stops_at_a_step_limit_goes_on_with_the_next_batch(breaks_first):
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    seen = []
    for _ in range(2):
        for batch in loader:
            if breaks_first and len(seen) == 4:
                break
            seen.append(train_on(lite, batch))
            if not breaks_first and len(seen) == 4:
                break
        if len(seen) == 4:
            loader = reloaded(lite, loader)
            break
    assert seen + [train_on(lite, batch) for batch in loader] == list(range(6))


def test_training_after_an_unknown_pass_that_saw_only_the_rest_is_refused():
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    for batch in islice(loader, 4):
        train_on(lite, batch)
    loader = reloaded(lite, loader)
    assert list(loader) == [4, 5]
    with pytest.raises(MisconfigurationException, match="got only the rest of the saved epoch"):
        train_on(lite, next(iter(loader)))


def one_ahead(loader):
    batches = iter(loader)
    upcoming = next(batches)
    for following in batches:
        yield upcoming
        upcoming = following
    yield upcoming


def peeking(loader):
    for batch in loader:
        next(iter(loader))
        yield batch


def kept_and_replayed(loader):
    kept = []
    for batch in loader:
        kept.append(batch)
        yield batch
    while True:
        yield from kept


INEXACT = {
    "prefetcher": (one_ahead, 2, "prefetcher"),
    "list": (list, 2, "batches that it has kept"),
    "cycle": (itertools.cycle, 1, "batches that it has kept"),
    "own cycle": (kept_and_replayed, 8, "batches that it has kept"),
    "peek with gradients": (peeking, 2, "two of its passes"),
    "zipped with itself": (lambda loader: (first for first, _ in zip(loader, loader, strict=True)), 2, "two of its"),
}


@pytest.mark.parametrize("kind", INEXACT)
def test_a_loop_that_cannot_be_exact_is_refused_once_it_is_saved(kind):
    around, last_step, reason = INEXACT[kind]
    lite = LightningLite("cpu")
    unsaved, saved = lite.setup_dataloaders(DataLoader(range(6)), DataLoader(range(6)))
    assert [train_on(lite, batch) for batch in islice(around(unsaved), 6)] == list(range(6))
    steps = 0
    with pytest.raises(MisconfigurationException, match=reason):
        for batch in around(saved):
            steps += 1
            assert steps <= last_step
            train_on(lite, batch)
            saved.state_dict()
    assert steps == last_step


def test_a_resumed_replay_is_refused_once_the_rest_repeats():
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    for batch in islice(kept_and_replayed(loader), 4):
        train_on(lite, batch)
    loader = reloaded(lite, loader)
    with pytest.raises(MisconfigurationException, match="batches that it has kept"):
        for batch in islice(kept_and_replayed(loader), 6):
            train_on(lite, batch)


def test_a_first_peek_with_gradients_inside_the_first_resumed_step_is_refused():
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    train_on(lite, next(iter(loader)))
    loader = reloaded(lite, loader)
    with pytest.raises(MisconfigurationException, match="two of its passes"):
        for batch in peeking(loader):
            train_on(lite, batch)


def test_a_resumed_script_that_leaves_out_an_early_pass_is_refused():
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    list(loader)
    train_on(lite, next(iter(loader)))
    loader = reloaded(lite, loader)
    with pytest.raises(MisconfigurationException, match="a resumed run must too"):
        train_on(lite, next(iter(loader)))


def test_an_epoch_that_was_left_goes_on_and_a_run_that_does_not_says_so(capfd):
    lite = LightningLite("cpu")
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    following = []
    for _ in range(2):
        for batch in islice(loader, 2):
            train_on(lite, batch)
        following.append(loader.state_dict())
    assert [state["position"] and state["position"]["units"] for state in following] == [2, None]
    assert capfd.readouterr().err.count("goes on with the epoch that this run has just left") == 1


def test_zipped_loaders_shuffle_as_in_plain_pytorch():
    def orders(size, prepare, join):
        seed_everything(0)
        first, second = (prepare(DataLoader(range(count), size, shuffle=True)) for count in (8, 12))
        return [(join(first, a), join(second, b)) for _ in range(2) for a, b in zip(first, second, strict=False)]

    def run(lite):
        return orders(4 // lite.world_size, lite.setup_dataloaders, lambda loader, batch: loader.gather(batch).tolist())

    plain = orders(4, lambda loader: loader, lambda _, batch: batch.tolist())
    assert [run(LightningLite("cpu")), *on_ranks(run)] == [plain] * 3


def test_rounds_without_training_between_them_draw_different_numbers():
    lite = LightningLite("cpu")
    loader, val = lite.setup_dataloaders(DataLoader(range(3)), DataLoader(range(2)))

    @torch.no_grad()
    def rounds():
        return [torch.rand(()).item() for _ in range(3) for _ in val]

    for batch in loader:
        inside_the_step = rounds()
        train_on(lite, batch)
        after_the_step = rounds()
        assert len(set(inside_the_step)) == len(set(after_the_step)) == 6


def test_what_the_script_draws_between_epochs_does_not_repeat():
    lite = LightningLite("cpu")
    loader, val = lite.setup_dataloaders(DataLoader(range(3)), DataLoader(range(2)))
    seed_everything(0)
    drawn = []
    for epoch in range(5):
        drawn.append(random.random())
        for batch in loader:
            train_on(lite, batch)
        if epoch % 2:
            with torch.no_grad():
                list(val)
    random.seed(0)
    assert drawn == [random.random() for _ in range(5)]


def test_a_validation_that_seeds_itself_does_not_reseed_training():
    def orders(prepare, backward):
        seed_everything(0)
        loader, val = prepare(DataLoader(range(8), shuffle=True)), prepare(DataLoader(range(2)))
        found = []
        for _ in range(3):
            for batch in loader:
                backward(torch.ones(1, requires_grad=True).sum())
                found.append(batch.item())
            with torch.no_grad(), torch.random.fork_rng():
                torch.manual_seed(0)
                list(val)
        return found

    lite = LightningLite("cpu")
    assert orders(lite.setup_dataloaders, lite.backward) == orders(lambda loader: loader, torch.Tensor.backward)


SPELLINGS = {
    "named iterator": """
batches = enumerate(loader)
for number, batch in batches:
    if number == limit:
        break
    step(batch)
""",
    "baseline": """
def run_epoch(trains):
    for batch in islice(loader, limit if trains else None):
        with torch.set_grad_enabled(trains):
            step(batch) if trains else baseline.append(batch.item())
run_epoch(False)
run_epoch(True)
""",
    "next at the bottom": """
batches = iter(loader)
batch = next(batches)
while batch is not None and len(seen) != limit:
    step(batch)
    batch = next(batches, None)
""",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_script_without_source_goes_on_after_an_edit(name):
    lite, seen, baseline = LightningLite("cpu"), [], []
    names = globals() | {"seen": seen, "baseline": baseline, "step": lambda batch: seen.append(train_on(lite, batch))}
    loader = lite.setup_dataloaders(DataLoader(range(6)))
    exec(SPELLINGS[name], names | {"loader": loader, "limit": 2})
    exec("# a comment\n" + SPELLINGS[name], names | {"loader": reloaded(lite, loader), "limit": None})
    assert seen == list(range(6))
    assert baseline == (2 * seen if name == "baseline" else [])

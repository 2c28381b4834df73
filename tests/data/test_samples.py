"""Windows of samples, uneven steps in a bare loop, and evaluations: each sample counts once on any process count."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from tqdm import tqdm

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.collectives.channel import Channel
from lite.data import dealer
from tests.support import assert_close, on_ranks


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def values(count):
    return torch.arange(1.0, count + 1).sin().view(-1, 1)


def means(data, size):
    return [part.mean().item() for part in data.split(size)]


class Probe:
    """The gradient of the mean of w * x is the mean of x."""

    def __init__(self, lite):
        net = nn.Linear(1, 1, bias=False)
        self.lite = lite
        self.model, self.optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.0))

    def step(self):
        self.optimizer.step()
        gradient = self.model.weight.grad.item()
        self.optimizer.zero_grad()
        return gradient

    def of_windows(self, windows):
        found = []
        for window in windows:
            for x in window:
                self.lite.backward(self.model(x).mean())
            found.append(self.step())
        return found

    def of_batches(self, batches, adjust=lambda loss, x: loss, **options):
        found = []
        for x in batches:
            self.lite.backward(adjust(self.model(x).mean(), x), **options)
            found.append(self.step())
        return found


@pytest.mark.parametrize("devices", [1, 3])
def test_each_window_holds_the_samples_asked_for(devices, monkeypatch):
    monkeypatch.setattr(dealer, "_CHUNK", 5)
    draw = random.Random(devices)
    settings = [(draw.randint(12, 25), draw.randint(1, 4), draw.randint(1, 12), draw.random() < 0.3) for _ in range(8)]

    def run(lite):
        probe = Probe(lite)
        for size, batch, samples, drop_last in [*settings, (14, 1, 4, False), (14, 2, 7, True)]:
            data = values(size)
            kept = data[: size - size % samples] if drop_last else data
            loader = DataLoader(data, batch, sampler=list(range(size)), drop_last=drop_last)
            loader = lite.setup_dataloaders(loader)
            windows = lite.accumulate(loader, samples=samples, weight=len if size % 2 else None)
            assert_close(probe.of_windows(windows), means(kept, samples), 1e-6)
            assert len(windows) == len(means(kept, samples))
            assert torch.equal(loader.gather(torch.cat([x for window in windows for x in window])), kept)

    on_ranks(run, devices=devices)


def whole_batches(data):
    return {
        "stream": DataLoader(Stream(data), 2),
        "batch sampler": DataLoader(data, batch_sampler=BatchSampler(SequentialSampler(data), 2, False)),
    }


@pytest.mark.parametrize("devices", [1, 3])
def test_whole_batches_fill_a_window_or_are_refused(devices):
    def run(lite):
        probe = Probe(lite)
        for loader in whole_batches(values(19)).values():
            loader = lite.setup_dataloaders(loader, shard=True)
            assert_close(probe.of_windows(lite.accumulate(loader, samples=8)), means(values(19), 8), 1e-6)
            with pytest.raises(MisconfigurationException, match=r"samples=7\)` cannot cut"):
                list(lite.accumulate(loader, samples=7))
        own = values(12).split(2)[lite.global_rank :: devices]
        assert_close(probe.of_windows(lite.accumulate(own, samples=6)), means(values(12), 6), 1e-6)

    on_ranks(run, devices=devices)


def test_windows_of_samples_resume_on_another_count(tmp_path):
    def run(lite, resumes):
        found = {}
        for kind, loader in (whole_batches(values(29)) | {"indexed": DataLoader(values(29), 3)}).items():
            loader = lite.setup_dataloaders(loader, shard=True)
            if resumes:
                lite.load(tmp_path / kind, {"data": loader})
            windows = iter(lite.accumulate(loader, samples=8))
            found[kind] = Probe(lite).of_windows(itertools.islice(windows, None if resumes else 2))
            if not resumes:
                lite.save({"data": loader}, tmp_path / kind)
        return found

    before = on_ranks(run, False, devices=3)[0]
    after = on_ranks(run, True, devices=2)[0]
    for kind in before:
        assert_close(before[kind] + after[kind], means(values(29), 8), 1e-6)


@pytest.mark.parametrize("options", [{"samples": 0}, {"samples": 2.5}, {"steps": 1, "samples": 4}])
def test_bad_arguments(options):
    with pytest.raises(MisconfigurationException, match="samples"):
        LightningLite("cpu").accumulate([], **options)


def test_planned_windows_need_no_meeting(monkeypatch):
    calls = []
    post = Channel._post
    monkeypatch.setattr(Channel, "_post", lambda self, call, *rest: calls.append(call) or post(self, call, *rest))

    def run(lite):
        assert len(list(lite.accumulate(lite.setup_dataloaders(DataLoader(range(41), 2)), 2))) == 6
        return calls.count("accumulate")

    assert on_ranks(run) == [1, 1]


@pytest.mark.parametrize("argument", ["steps", "samples"])
def test_ranks_that_cut_other_windows_get_an_error(argument):
    def run(lite):
        list(lite.accumulate(lite.setup_dataloaders(DataLoader(range(20))), **{argument: 2 + lite.global_rank}))

    with pytest.raises(CollectiveError, match=r"differ in length|same `samples`"):
        on_ranks(run)


def test_a_bare_loop_weights_uneven_steps(capfd):
    def run(lite):
        probe = Probe(lite)
        for size in (9, 11):  # a filler, and a short batch
            data = values(size)
            own = torch.cat(data.split(2)[lite.global_rank :: 2])
            loaders = [
                *lite.setup_dataloaders(DataLoader(data, 2), *whole_batches(data).values(), shard=True),
                lite.setup_dataloaders(DataLoader(data.split(2), None)),
                *lite.setup_dataloaders(DataLoader(own, 2), DataLoader(Stream(own), 2), shard=False),
            ]
            for loader in loaders:
                assert_close(probe.of_batches(tqdm(loader, disable=True)), means(data, 4), 1e-6)

    on_ranks(run)
    assert "Lite:" not in capfd.readouterr().err


def test_a_closure_in_a_bare_loop_sees_the_loss_of_all_samples():
    def run(lite):
        probe = Probe(lite)
        found = []
        for x in lite.setup_dataloaders(DataLoader(values(7), 2)):

            def closure(x=x):
                loss = probe.model(x).mean()
                lite.backward(loss)
                return loss

            found.append(probe.optimizer.step(closure).item() / probe.model.weight.item())
        return found

    assert_close(on_ranks(run), [means(values(7), 4)] * 2, 1e-5)


def test_a_script_that_looks_after_fillers_itself_stays_right(capfd):
    def run(lite):
        probe = Probe(lite)
        for size in (9, 11):
            loader = lite.setup_dataloaders(DataLoader(values(size), 2))

            def weighted(loss, x, loader=loader):
                own = 0 if loader.is_filler else len(x)
                return loss * own * lite.world_size / lite.all_reduce(own, reduce_op="sum")

            def zeroed(loss, x, loader=loader):
                return loss * (not loader.is_filler)

            assert_close(probe.of_batches(loader, weighted, rescale=False), means(values(size), 4), 1e-6)
            assert_close(probe.of_batches(loader, zeroed), means(values(size), 4), 1e-6)

    on_ranks(run)
    assert "Lite:" not in capfd.readouterr().err


def test_an_evaluation_needs_no_filler_where_the_sizes_allow(monkeypatch):
    monkeypatch.setattr(dealer, "_CHUNK", 6)

    @torch.no_grad()
    def run(lite):
        for size, batch in itertools.product((3, 7, 8, 13, 14), (2, 4)):
            loader = lite.setup_dataloaders(DataLoader(range(size), batch, sampler=list(range(size))))
            seen = []
            in_order = []
            for x in loader:
                assert not loader.is_filler and len(x) <= batch
                seen.append(x)
                in_order += loader.gather(x).tolist()
            assert in_order == loader.gather(torch.cat(seen)).tolist() == list(range(size))
            assert len(seen) == len(loader)

    on_ranks(run, devices=3)


def test_torchmetrics_gives_one_processs_value(capfd):
    classification = pytest.importorskip("torchmetrics.classification")
    scores = torch.rand(9, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(9) % 2

    def run(lite):
        metric = classification.BinaryAUROC()
        for score, label in lite.setup_dataloaders(DataLoader(list(zip(scores, labels, strict=True)), 4)):
            with torch.no_grad():
                metric.update(score, label)
        return metric.compute()

    assert_close(on_ranks(run), [classification.BinaryAUROC()(scores, labels)] * 2, 1e-6)
    assert "Lite:" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "join",
    [
        lambda lite, batches: lite.all_reduce(len(batches), reduce_op="sum"),
        lambda lite, batches: lite.all_concat(torch.cat(batches).float()),
        lambda lite, batches: lite.all_gather(len(batches)),
    ],
)
def test_a_filler_that_an_evaluation_overlooks_is_not_counted(join, capfd):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(range(3)))
        with torch.no_grad():
            assert lite.all_reduce(sum(not loader.is_filler for _ in loader), reduce_op="sum") == 3
            assert lite.all_reduce(len(loader.gather(torch.cat(list(loader))))) == 3
            assert lite.all_reduce(sum(0.25 for _ in loader)) == 0.5  # a mean for the log
            assert lite.all_concat([{"steps": 2}]) == [{"steps": 2}] * 2
            assert lite.all_gather("done") == ["done"] * 2
            join(lite, list(loader))

    with pytest.raises(MisconfigurationException, match=r"rank 1 got a filler.*is_filler"):
        on_ranks(run)
    assert capfd.readouterr().err.count("Lite: The last pass") == 1


def test_a_distributed_samplers_padding_is_not_summed_unless_the_script_asks_for_it():
    @torch.no_grad()
    def run(lite):
        def evaluate(size, **options):
            plain = DataLoader(range(size), 2, sampler=DistributedSampler(range(size), shuffle=False))
            loader = lite.setup_dataloaders(plain, **options)
            return loader, torch.cat(list(loader))

        assert lite.all_reduce(len(evaluate(6)[1]), reduce_op="sum") == 6
        assert lite.all_reduce(len(evaluate(5, replace_sampler=False)[1]), reduce_op="sum") == 6
        loader, seen = evaluate(5)
        assert lite.all_gather(seen).T.flatten()[:5].tolist() == loader.gather(seen).tolist() == [0, 1, 2, 3, 4]
        assert lite.all_reduce(1, reduce_op="sum") == 2
        _, seen = evaluate(5)
        if lite.global_rank == 1:  # it raises before it sends anything
            with pytest.raises(MisconfigurationException, match=r"rank 1 got .* padding.*replace_sampler=False"):
                lite.all_reduce(seen.sum(), reduce_op="sum")

    on_ranks(run)


def test_a_distributed_sampler_fills_windows_of_samples():
    def run(lite):
        loader = DataLoader(values(12), 2, sampler=DistributedSampler(values(12), shuffle=False))
        return Probe(lite).of_windows(lite.accumulate(lite.setup_dataloaders(loader), samples=8))

    assert_close(on_ranks(run), [means(values(12), 8)] * 2, 1e-6)


def test_the_number_of_windows_that_only_the_pass_can_tell():
    lite = LightningLite("cpu")
    windows = lite.accumulate(lite.setup_dataloaders(DataLoader(range(4), batch_sampler=[[0], [1], [2, 3]])), samples=2)
    with pytest.raises(TypeError, match=r"batch sampler.*`steps=`"):
        len(windows)
    assert [len(window) for window in list(windows)] == [2, 1]

"""torchmetrics gives one process's result, with no line in the script."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, PearsonCorrCoef, SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassPrecision, MulticlassRecall

from lite import MisconfigurationException
from lite.strategies import GridStrategy
from tests.support import Cases, assert_close, forked, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:No (positive|negative) samples")


def dataset(size):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(size, 3, generator=generator), torch.arange(size) % 3)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = [MulticlassAccuracy, MulticlassPrecision, MulticlassRecall, MulticlassAUROC]
        self.classes = MetricCollection([kind(3) for kind in kinds])
        self.count, self.mean, self.all, self.pearson = SumMetric(), MeanMetric(), CatMetric(), PearsonCorrCoef()

    def add(self, x, y, how="update"):
        getattr(self.classes, how)(x, y)
        getattr(self.count, how)(torch.ones(len(x)))
        getattr(self.mean, how)(x[:, 0])
        getattr(self.all, how)(y.float())
        self.pearson.update(x[:, 0], x[:, 1])

    def results(self):
        found = {name: getattr(self, name).compute() for name in ("count", "mean")}
        if found["count"] > 3:  # torchmetrics finds no variance in single samples
            found["pearson"] = self.pearson.compute()
        return self.classes.compute() | found | {"all": self.all.compute().sort().values}


def one_process(size):
    scores = Scores()
    scores.add(*dataset(size)[:])
    return scores.results()


SIZES = [9, 3]  # the second leaves a rank without any real batch
cases = Cases()


def scored(lite, batch, how="update", around=iter):
    found = []
    for size in SIZES:
        scores = Scores()
        for x, y in around(lite.setup_dataloaders(DataLoader(dataset(size), batch))):
            scores.add(x, y, how)
        found.append(scores.results())
    return found


@cases.add
def update_in_an_evaluation(lite):
    with torch.no_grad():
        return scored(lite, 1)


@cases.add
def forward_with_gradients_on(lite):
    return scored(lite, 2, "forward")


@cases.add
def in_windows(lite):
    return scored(lite, 1, around=lambda loader: (one for window in lite.accumulate(iter(loader), 2) for one in window))


@cases.add
def computed_inside_the_last_step(lite):
    found = []
    for size in SIZES:
        scores = Scores()
        loader = lite.setup_dataloaders(DataLoader(dataset(size), 1))
        for step, (x, y) in enumerate(loader, 1):
            scores.add(x, y)
            if step == len(loader):
                found.append(scores.results())
                scores.count.reset()
        assert scores.count.sum_value == 0
    return found


@cases.add
def behind_a_distributed_sampler(lite):
    found = []
    for size in SIZES:
        scores = Scores()
        sampler = DistributedSampler(dataset(size), shuffle=False)
        for x, y in lite.setup_dataloaders(DataLoader(dataset(size), 4, sampler=sampler)):
            scores.add(x, y, "forward")
        found.append(scores.results())
    return found


@cases.add
def in_an_evaluation_behind_a_distributed_sampler(lite):
    with torch.no_grad():
        return behind_a_distributed_sampler(lite)


@cases.add
def inside_a_model_that_trains(lite):
    class Model(nn.Linear):
        def forward(self, x, y):
            self.scores.add(x, y)
            return super().forward(x).mean()

    found = []
    for size in SIZES:
        model = Model(3, 1)
        model.scores = Scores()
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for x, y in lite.setup_dataloaders(DataLoader(dataset(size), 2)):
            lite.backward(model(x, y))
            optimizer.step()
        found.append(model.module.scores.results())
    return found


@pytest.mark.parametrize("name", cases)
def test_fillers_do_not_count(name):
    assert_close(cases.results(name, devices=4), [[one_process(size) for size in SIZES]] * 4, 1e-5)


def test_an_update_after_the_loop_leaves_the_filler_out_or_is_refused():
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(torch.arange(1.0, 6), 1))
        late, inside, best = SumMetric(), SumMetric(), MeanMetric()
        with torch.no_grad():
            late.update(torch.cat([x for x in loader if inside(x) is not None]))
            best.update(inside.compute())
            found = [late.compute().item(), best.compute().item()]
            try:
                for x, _ in itertools.pairwise(itertools.chain(loader, [None])):
                    inside.update(x)
            except MisconfigurationException as error:
                found.append("does not read ahead" in str(error))
        return found

    assert on_ranks(run) == [[15, 15], [15, 15, True]]


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)) for _ in range(2)))


def test_a_pipeline_has_its_values_on_the_last_stage():
    def run(lite):
        model = lite.setup(blocks())
        loader = lite.setup_dataloaders(DataLoader(dataset(5), 1))
        mean, count = MeanMetric(), SumMetric()

        def step(batch):
            count.update(1)
            output = model(batch[0])
            mean.update(output)
            return output.mean()

        found = []
        for _ in range(2):
            with torch.no_grad():
                for window in lite.accumulate(loader, 2):
                    lite.forward_backward(window, step)
            found.append((mean.compute(), count.compute().item()))
        return found

    mean = blocks()(dataset(5)[:][0]).mean().detach()
    assert_close(on_ranks(run, strategy="mesh:pipeline=2", devices=4), [[(mean, 5.0), (mean, 10.0)]] * 4, 1e-6)


def test_ranks_that_share_their_samples_count_them_once():
    assert_close(on_ranks(scored, 2, strategy="mesh:tensor=2"), [[one_process(size) for size in SIZES]] * 2, 1e-5)


def test_a_grids_tiles_all_count_and_its_whole_tensors_once():
    images = torch.arange(48.0).view(3, 1, 4, 4)

    def run(lite):
        whole, tiles = SumMetric(), SumMetric()
        for x in lite.setup_dataloaders(DataLoader(images, 2)):
            whole.update(x)
            tiles.update(lite.strategy.grid.split(x))
        return [whole.compute(), tiles.compute()]

    assert_close(on_ranks(run, strategy=GridStrategy(h=2)), [[images.sum()] * 2] * 2)


def test_the_patches_end_with_the_job():
    def run(lite):
        before = dict(vars(Metric))
        lite.setup(nn.Linear(1, 1))
        is_patched = dict(vars(Metric)) != before
        lite._lite_job.patches.release()
        return is_patched, dict(vars(Metric)) == before

    assert forked().launch(run) == (True, True)

"""Who weights a loss. Every loop here gives one process's weights, or is refused in its first steps."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from lite import LightningLite, MisconfigurationException
from tests.support import Cases, assert_close, on_ranks


def dataset(size):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(size, 3, generator=generator), torch.randn(size, 1, generator=generator))


def make_model(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), *layers, nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def losses(model, x, y):
    output = model(x)
    return F.mse_loss(output, y), output.abs().mean()


def loss_of(model, x, y):
    mse, aux = losses(model, x, y)
    return mse + 0.1 * aux


def one_process(size, batch):
    model, optimizer = make_model()
    for x, y in DataLoader(dataset(size), batch):
        loss_of(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def logs_the_loss(lite, loader, model, x, y):
    loss = loss_of(model, x, y)
    lite.all_reduce(loss.detach()).item()
    lite.all_reduce(len(x), reduce_op="sum").item()
    dist.all_reduce(loss.detach().clone())
    lite.backward(loss)


def logs_a_part_of_the_loss(lite, loader, model, x, y):
    mse, aux = losses(model, x, y)
    assert lite.all_reduce({"mse": mse.item(), "aux": aux.detach()})
    lite.backward(mse + 0.1 * aux, rescale=True)
    lite.all_reduce(len(x), reduce_op="sum").item()


def logs_sums_before_it_divides_by_a_constant(lite, loader, model, x, y):
    loss = 3 * loss_of(model, x, y)
    dist.all_reduce(loss.detach().clone())
    lite.all_reduce({"loss": loss.item() * len(x), "samples": len(x)}, reduce_op="sum").items()
    lite.backward(loss / 3, rescale=True)


def reads_is_filler(lite, loader, model, x, y):
    assert loader.is_filler in (True, False)
    lite.backward(loss_of(model, x, y))


def plain_backward(lite, loader, model, x, y):
    loss_of(model, x, y).backward()


def counts_and_says_that_it_is_a_mean(lite, loader, model, x, y):
    lite.all_reduce(len(x), reduce_op="sum").item()
    lite.backward(loss_of(model, x, y), rescale=True)


def share(loader, x, reduce):
    own = 0 if loader.is_filler else len(x)
    return own * 2 / reduce(torch.tensor(float(own)))


def torchs_sum(count):
    dist.all_reduce(count)
    return count


def weights_its_loss_and_says_so(lite, loader, model, x, y):
    lite.backward(loss_of(model, x, y) * share(loader, x, torchs_sum), rescale=False)


STEPS = [
    logs_the_loss,
    logs_a_part_of_the_loss,
    logs_sums_before_it_divides_by_a_constant,
    reads_is_filler,
    plain_backward,
    counts_and_says_that_it_is_a_mean,
    weights_its_loss_and_says_so,
]


def trained_by(step):
    def train(lite):
        found = []
        for batch in (4, 5):  # a short batch, and a filler
            model, optimizer = lite.setup(*make_model())
            loader = lite.setup_dataloaders(DataLoader(dataset(21), batch))
            for x, y in loader:
                step(lite, loader, model, x, y)
                optimizer.step()
                optimizer.zero_grad()
            found.append(lite.full_state_dict(model))
        return found

    return train


right = Cases({step.__name__: trained_by(step) for step in STEPS})


@pytest.mark.parametrize("name", right)
def test_the_weights_are_one_processs(name):
    assert_close(right.results(name), [[one_process(21, 8), one_process(21, 10)]] * 2, 1e-6)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def steps_until_refused(lite, batches, message, adjust=lambda loss, x: loss, backward=None):
    model, optimizer = lite.setup(*make_model())
    steps = 0
    with pytest.raises(MisconfigurationException, match=message):
        for x, y in batches():
            (backward or lite.backward)(adjust(loss_of(model, x, y), x))
            optimizer.step()
            steps += 1
    return steps


def test_two_readings_are_refused_in_the_first_steps():
    def run(lite):
        def loader(size=41):
            return lite.setup_dataloaders(DataLoader(dataset(size), 2))

        for reduce in (torchs_sum, lambda count: 2 * lite.all_reduce(count), lambda n: lite.all_gather(n).sum()):
            for backward in (lite.backward, torch.Tensor.backward):
                data = loader()

                def weighted(loss, x, data=data, reduce=reduce):
                    return loss * share(data, x, reduce)

                assert steps_until_refused(lite, lambda data=data: data, "rescale=False", weighted, backward) == 0

        def zipped():
            return (first for first, _ in zip(loader(), loader(60), strict=False))

        def ragged():
            items = [dataset(length)[:] for length in (5, 9, 3, 7)]
            return lite.setup_dataloaders(DataLoader(Stream(items), None), shard=True)

        assert steps_until_refused(lite, zipped, "several loaders") == 1
        assert steps_until_refused(lite, lambda: (one for one, _ in itertools.pairwise(loader())), "reads ahead") == 0
        assert steps_until_refused(lite, lambda: list(loader()), "list") == 0
        assert steps_until_refused(lite, lambda: itertools.cycle(loader(5)), "cycle") == 1
        assert steps_until_refused(lite, lambda: itertools.cycle(one for one in loader(5)), "cycle") == 3

        def by_mean_weight(loss, x):
            return loss / lite.all_reduce(x.abs().sum()).clamp(min=0.1).item()

        def by_a_constant_after_logging(loss, x):
            lite.all_reduce(loss.detach()).item()
            return loss / 3

        def by_the_total(loss, x):
            return loss * (3 / torchs_sum(torch.tensor(len(x))).item())

        assert steps_until_refused(lite, loader, "rescale=False", by_mean_weight) == 0
        assert steps_until_refused(lite, loader, "rescale=False", by_the_total) == 0
        assert steps_until_refused(lite, loader, "rescale=True", by_a_constant_after_logging) == 0

        model, optimizer = lite.setup(*make_model())
        with pytest.raises(MisconfigurationException, match="were assigned"):
            for x, y in loader():
                weight = model.module[0].weight
                (weight.grad,) = torch.autograd.grad(loss_of(model, x, y), weight)
                optimizer.step()
        assert steps_until_refused(lite, ragged, "first dimension") == 0

    on_ranks(run)


def test_nothing_is_refused_where_all_steps_are_even():
    def run(lite):
        model, optimizer = lite.setup(*make_model())
        short, longer = lite.setup_dataloaders(DataLoader(dataset(16), 2), DataLoader(dataset(41), 2))
        for (x, y), _ in zip(short, longer, strict=False):
            lite.backward(loss_of(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
        found = [lite.full_state_dict(model)]
        model, optimizer = lite.setup(*make_model())
        for x, y in short:
            lite.backward(loss_of(model, x, y) * share(short, x, torchs_sum))
            optimizer.step()
            optimizer.zero_grad()
        return [*found, lite.full_state_dict(model)]

    assert_close(on_ranks(run), [[one_process(16, 4)] * 2] * 2, 1e-6)


def test_training_goes_on_with_other_data_after_an_uneven_epoch():
    def train(model, optimizer, backward, loader):
        for x, y in itertools.chain(loader, [dataset(4)[:]] * 3):
            backward(loss_of(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def run(lite):
        return train(*lite.setup(*make_model()), lite.backward, lite.setup_dataloaders(DataLoader(dataset(21), 5)))

    assert_close(on_ranks(run), [train(*make_model(), torch.Tensor.backward, DataLoader(dataset(21), 10))] * 2, 1e-6)


class Summing(nn.Linear):
    """Divides as a model of transformers does."""

    def forward(self, x, num_items_in_batch=None):
        return super().forward(x).sum() / (num_items_in_batch or len(x))


@pytest.mark.parametrize("counts", ["by looking", "by argument"])
def test_a_loss_divided_by_the_windows_count(counts):
    def gradient(**options):
        lite = LightningLite("cpu")
        model = lite.setup(Summing(1, 1, bias=False))
        for window in lite.accumulate([torch.ones(1, 1), torch.full((3, 1), 5.0)], 2):
            total = sum(map(len, window)) if counts == "by looking" else 4
            for x in window:
                loss = model(x) * len(x) / total if counts == "by looking" else model(x, num_items_in_batch=total)
                lite.backward(loss, **options)
        return model.weight.grad.item()

    assert gradient(rescale=False) == 4
    with pytest.raises(MisconfigurationException, match="rescale=False"):
        gradient()


@pytest.mark.parametrize(("devices", "sizes"), [(2, (35, 34)), (3, (26, 29))])
def test_batch_norm_trains_where_a_rank_is_left_with_one_sample(devices, sizes):
    def run(lite):
        for size in sizes:
            model, optimizer = lite.setup(*make_model(nn.BatchNorm1d(4)))
            loader = lite.setup_dataloaders(DataLoader(dataset(size), 8))
            for batches in (loader, (batch for window in lite.accumulate(loader, samples=size) for batch in window)):
                seen = []
                for x, y in batches:
                    lite.backward(loss_of(model, x, y))
                    optimizer.step()
                    seen.append(y)
                assert_close(loader.gather(torch.cat(seen)), dataset(size)[:][1])

    on_ranks(run, devices=devices)


def test_a_lone_sample_is_normalized_by_the_running_statistics():
    def run(lite):
        data = dataset(25)
        own = TensorDataset(*data[:16] if lite.is_global_zero else data[16:])
        for plain, shard in [
            (DataLoader(Stream(data), 8, num_workers=1), True),
            (DataLoader(data, batch_sampler=BatchSampler(range(25), 8, drop_last=False)), True),
            (DataLoader(own, 8), False),
        ]:
            layers = nn.BatchNorm1d(4, momentum=0.0), nn.BatchNorm1d(4, track_running_stats=False)
            model, _ = lite.setup(*make_model(*layers))
            normalized = []
            layers[0].register_forward_hook(lambda _, given, result, kept=normalized: kept.append((given[0], result)))
            for x, y in lite.setup_dataloaders(plain, shard=shard):
                lite.backward(loss_of(model, x, y))
            assert all(weight.grad.isfinite().all() for weight in model.parameters())
            if not lite.is_global_zero:
                assert_close(*normalized[-1], 1e-4)
        with pytest.raises(ValueError, match="more than 1 value"):  # no step has statistics
            for x, _ in lite.setup_dataloaders(DataLoader(data, 1)):
                model.module(x)

    on_ranks(run)


@pytest.mark.slow
def test_a_compiled_batch_norm_takes_a_lone_sample():
    def run(lite):
        model = lite.setup(torch.compile(make_model(nn.BatchNorm1d(4))[0], backend="aot_eager"))
        for x, y in lite.setup_dataloaders(DataLoader(dataset(19), 8)):
            lite.backward(loss_of(model, x, y))
        return len(x), all(weight.grad.isfinite().all() for weight in model.parameters())

    assert on_ranks(run) == [(2, True), (1, True)]


def test_torchs_all_reduce_still_compiles_and_raises_its_own_errors():
    def doubled(x):
        total = x * 1
        dist.all_reduce(total)
        return total

    def run(lite):
        lite.setup(nn.Linear(1, 1))
        with pytest.raises(TypeError, match="Tensor"):
            dist.all_reduce("text")
        return torch.compile(doubled, backend="eager", fullgraph=True)(torch.ones(())).item()

    assert on_ranks(run) == [2, 2]

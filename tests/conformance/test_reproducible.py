"""With `reproducible=True`, random layers, noise and BatchNorm give one process's weights on any process count."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lite import LightningLite
from lite.train.reproducible import counter
from tests.support import Cases, assert_close, on_ranks

cases = Cases()
SAMPLES, GLOBAL_BATCH = 26, 12  # the last step leaves one rank of three without a sample, and the others with one


def sequences(count=SAMPLES):
    return torch.randn(count, 5, 8, generator=torch.Generator().manual_seed(1))


def train(lite, build, loss_of, dataset=None, **loader_options):
    lite.seed_everything(0)
    net = build()
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5))
    dataset = TensorDataset(sequences()) if dataset is None else dataset
    loader = DataLoader(dataset, GLOBAL_BATCH // lite.world_size, shuffle=True, **loader_options)
    loader = lite.setup_dataloaders(loader)
    for _ in range(2):
        torch.rand(1 + lite.global_rank)  # the shuffle must not depend on what else is drawn
        for (x,) in loader:
            lite.backward(loss_of(model, x), model=model)
            optimizer.step()
            optimizer.zero_grad()
    return lite.full_state_dict(model)


def reconstruction(model, x):
    return F.mse_loss(model(x), x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3)
        self.recurrent = nn.GRU(8, 8, num_layers=2, dropout=0.3)
        self.others = nn.Sequential(nn.Dropout1d(0.2), nn.AlphaDropout(0.2), nn.RReLU(), nn.Linear(8, 8))

    def forward(self, x):
        by_position = checkpoint(self.block, x, use_reentrant=False).transpose(0, 1)
        attended, _ = self.attention(by_position, by_position, by_position)
        x = self.recurrent(attended)[0].transpose(0, 1)
        return self.others(F.dropout(x.reshape(-1, 8), 0.2).view(x.shape))


@cases.add
def dropout_of_every_kind(lite):
    return train(lite, Mixed, reconstruction)


@cases.add
def draws_in_the_loop(lite):
    def loss_of(model, x):
        time = torch.randint(0, 100, (len(x),), device=x.device).view(-1, 1, 1) / 100
        noise = torch.randn_like(x)
        weight = torch.distributions.Beta(2.0, 2.0).sample((len(x), 1, 1)).to(x.device)
        for_all = torch.rand(1).item() + random.random() + np.random.rand()
        return (weight * (model(x + time * noise) - noise).square()).mean() * for_all

    return train(lite, lambda: nn.Linear(8, 8), loss_of)


@cases.add
def batch_norm(lite):
    def build():
        return nn.Sequential(
            nn.BatchNorm1d(5, momentum=None),
            nn.Flatten(),
            nn.Linear(40, 40),
            nn.BatchNorm1d(40, eps=0.1),  # the variance of the last two samples may be all but 0
            nn.Unflatten(1, (5, 8)),
        )

    return train(lite, build, reconstruction, TensorDataset(sequences() + 3))


@cases.add
def empty_weights_in_the_batchs_shape(lite):
    def build():
        with lite.init_module(empty_init=True):  # they are drawn at the first forward, while a batch is out
            return nn.Sequential(nn.Linear(8, GLOBAL_BATCH), nn.Linear(GLOBAL_BATCH, 8))

    return train(lite, build, reconstruction)


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return (sequences()[index] * random.random() + np.random.rand() + torch.randn(5, 8) / 4,)


@cases.add
def augmentation(lite):
    return train(lite, lambda: nn.Linear(8, 8), reconstruction, Augmented(), num_workers=lite.world_size % 2)


@cases.add
def windows_of_samples(lite):
    lite.seed_everything(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    loader = lite.setup_dataloaders(DataLoader(Augmented(), batch_size=3, shuffle=True))
    for window in lite.accumulate(loader, samples=11):
        for (x,) in window:
            lite.backward(reconstruction(model, x + torch.randn_like(x)) * torch.rand(()), model=model)
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@functools.cache
def on_one_process(name):
    return LightningLite("cpu", reproducible=True).launch(globals()[name])


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize(
    ("strategy", "devices"),
    [("ddp", 2), ("ddp", 3), ("ddp_sharded", 3), ("fsdp", 3), ("deepspeed_stage_2", 2), ("deepspeed_stage_3", 3)],
)
def test_the_weights_do_not_depend_on_the_process_count(strategy, devices, name):
    for weights in cases.results(name, strategy=strategy, devices=devices, reproducible=True):
        assert_close(weights, on_one_process(name), 1e-5)


@pytest.mark.parametrize("reproducible", [False, True])
def test_sync_batch_norm_on_cpu_ranks_is_plain_batch_norm(reproducible):
    data = sequences(12).flatten(1)

    def step(model, x, backward):
        x = x.requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        backward(output.cos().mean() + slope.square().mean())

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(40, 6), nn.BatchNorm1d(6))
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))

    def run(lite):
        model, optimizer = lite.setup(synced, torch.optim.SGD(synced.parameters(), lr=0.1))
        step(model, data.chunk(3)[lite.global_rank].clone(), lite.backward)
        optimizer.step()
        return lite.full_state_dict(model)

    results = on_ranks(run, devices=3, reproducible=reproducible)
    step(plain, data.clone(), torch.Tensor.backward)
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(results, [plain.state_dict()] * 3, 1e-5)


def test_sync_batch_norm_leaves_out_a_filler():
    def run(lite):
        model = lite.setup(nn.SyncBatchNorm(1, momentum=1.0))
        for x in lite.setup_dataloaders(DataLoader(torch.tensor([[1.0], [5.0]]))):
            model(x)
        return model.running_mean.item(), model.running_var.item()

    assert on_ranks(run, devices=3) == [(3.0, 8.0)] * 3


def test_each_sample_and_epoch_gets_its_own_numbers_however_it_is_padded():
    def run(lite, length):
        lite.seed_everything(0)
        loader = lite.setup_dataloaders(DataLoader(range(6), batch_size=3))
        return torch.cat([F.dropout(torch.ones(3, 2, length, length)) for _ in range(2) for _ in loader])

    short, long = (LightningLite("cpu", reproducible=True).launch(run, length) for length in (7, 9))
    assert len(short.flatten(1).unique(dim=0)) == 12
    assert torch.equal(short, long[:, :, :7, :7])


def test_the_numbers_have_the_right_distributions():
    stream = counter.Stream(counter.key_words(range(64), torch.device("cpu")), salt=7, offsets=[0, 0])
    shape = (64, 16, 256)
    normal = counter.normal(stream, shape, torch.float32)
    assert_close(torch.stack([normal.mean(), normal.std(), normal.pow(4).mean() / 3]), torch.tensor([0.0, 1, 1]), 0.02)
    for rows in (normal.flatten(1), normal.flatten(0, 1).T):  # neither samples nor positions are correlated
        assert torch.corrcoef(rows).fill_diagonal_(0).abs().max() < 5.5 / rows.shape[1] ** 0.5
    assert counter.below(stream, shape, 0.9).float().mean() == pytest.approx(0.9, abs=0.003)
    assert (counter.integers(stream, shape) % 10).flatten().bincount().float().std() < 400
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        values = counter.uniform(stream, shape, dtype).to(dtype)
        assert values.min() >= 0 and values.max() < 1 and values.double().mean() == pytest.approx(0.5, abs=0.005)


def test_draws_from_one_line_are_told_apart_by_their_turn():
    def run(lite):
        def draw(count):
            return torch.rand(count).tolist()

        lite.seed_everything(0)
        return [(draw(len(x)), draw(1)) for x in lite.setup_dataloaders(DataLoader(range(8), batch_size=3))][-1]

    (own, common), (other_own, other_common) = on_ranks(run, reproducible=True)
    assert len(own) == 1 and own != other_own and common == other_common


def test_noise_on_weights_is_the_same_on_all_ranks_even_in_the_batchs_shape():
    def run(lite):
        model = lite.setup(nn.Linear(2, 2))
        for _ in lite.setup_dataloaders(DataLoader(range(4), batch_size=2)):
            return F.dropout(model.weight.detach(), 0.5), torch.randn_like(model.weight), torch.randn(2, 2)

    first, second = on_ranks(run, reproducible=True)
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [True, True, False]


def test_what_stays_dependent_on_the_count_is_named_once(capfd):
    def run(lite):
        model = lite.setup(nn.Sequential(nn.Linear(1, 1), nn.Dropout()))
        optimizer = lite.setup_optimizers(torch.optim.SGD(model.parameters()))
        for x in lite.setup_dataloaders(DataLoader(torch.ones(12, 1), batch_size=3)):
            torch.randperm(len(x))
            torch.randn(len(x), generator=torch.Generator())
            np.random.rand(len(x))
            lite.backward(model(torch.cat([x, x])).sum())
            optimizer.step()
        F.dropout(model[0](x))

    on_ranks(run, reproducible=True)
    notes = [line for line in capfd.readouterr().err.splitlines() if "despite `reproducible=True`" in line]
    expected = ["permutes", "generator of its own", "rows together", "NumPy's generator", "outside a loop"]
    assert len(notes) == len(expected) and all(text in note for text, note in zip(expected, notes, strict=True))


def test_torch_is_as_before_once_the_job_has_ended():
    def draw():
        torch.manual_seed(0)
        return F.dropout(torch.ones(4, 9))

    before, batch_norm = draw(), F.batch_norm
    LightningLite("cpu", reproducible=True).launch(draws_in_the_loop)
    assert torch.equal(draw(), before) and F.batch_norm is batch_norm


def test_without_the_flag_each_shard_still_has_its_own_masks():
    def run(lite):
        lite.seed_everything(0)
        loader = lite.setup_dataloaders(DataLoader(torch.ones(64, 64), batch_size=4, shuffle=True))
        return [tuple(mask) for x in loader for mask in F.dropout(x).tolist()]

    assert len({mask for masks in on_ranks(run, devices=4) for mask in masks}) == 64

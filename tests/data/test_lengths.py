"""Regrouping a window by length changes its batches, and neither its samples nor its gradient."""

import copy
import math
import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    SequentialSampler,
    Subset,
)

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.data.grouping import Budget, plan_rounds, split_further
from tests.support import Cases, assert_close, on_ranks

COUNT = 45
WINDOW = 16
LENGTHS = np.random.default_rng(0).lognormal(3.2, 1.1, COUNT).clip(2, 300).astype(int).tolist()
SAMPLES = [{"id": index, "tokens": (torch.arange(length) * 3 + index) % 11} for index, length in enumerate(LENGTHS)]


def length_of(sample):
    return len(sample["tokens"])


def collate(samples):
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first=True, padding_value=-1)
    ids = torch.tensor([sample["id"] for sample in samples])
    return {"ids": ids, "tokens": tokens.clamp(min=0), "attention_mask": tokens >= 0}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Backwards(Sampler):
    def __iter__(self):
        return iter(reversed(range(COUNT)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(8, 11)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def loss_of(model, batch):
    mask = batch["attention_mask"]
    return F.cross_entropy(model(batch["tokens"])[mask], (batch["tokens"][mask] * 2) % 11)


def tokens_in(batch):
    return batch["attention_mask"].sum()


def plain_weights(windows):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for ids in windows:
        loss_of(model, collate([SAMPLES[index] for index in ids])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def batches_of(data=SAMPLES, size=4, **options):
    return DataLoader(data, size, collate_fn=collate, **options)


def shuffled(**options):
    return batches_of(shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def ids_by_batch(loader, windows):
    return [[[] if loader.is_filler else batch["ids"].tolist() for batch in window] for window in windows]


def joined(ranks):
    """Each window's samples over all ranks."""
    return [sorted(id_ for window in same for batch in window for id_ in batch) for same in zip(*ranks, strict=True)]


# The plan


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_holds_each_sample_once_within_the_bound(seed):
    rng = np.random.default_rng(seed)
    ranks = int(rng.choice([1, 2, 3, 4, 7, 8]))
    count = int(rng.choice([1, 5, 33, 64, 512]))
    lengths = np.ceil(rng.lognormal(3, rng.choice([0.0, 0.1, 1.2]), count))
    rows = int(rng.choice([2, 8]))
    is_default = seed % 3 > 0
    budget = Budget(rows * lengths.max() if is_default else 50, rng.choice([48, 2048]))
    plans = [plan_rounds(lengths, budget, rank, ranks) for rank in range(ranks)]
    batches = [own for plan in plans for own, _ in plan]
    assert sorted(np.concatenate(batches)) == list(range(count))
    for same_round in zip(*plans, strict=True):
        assert {total for _, total in same_round} == {sum(len(own) for own, _ in same_round)}
    assert all(len(own) <= 1 or len(own) * lengths[own].max() <= budget.max_tokens for own in batches)
    assert all(map(len, batches)) or count < 2 * ranks or not is_default


@pytest.mark.parametrize(("ranks", "samples"), [(1, 64), (2, 64), (8, 256), (1024, 4096)])
def test_the_slowest_rank_has_little_more_than_its_share(ranks, samples):
    lengths = np.ceil(np.random.default_rng(0).lognormal(3.5, 1.1, samples).clip(1, 512))
    plans = [plan_rounds(lengths, Budget(8 * 512, 48), rank, ranks) for rank in range(0, ranks, max(1, ranks // 32))]
    in_lockstep = sum(max(len(own) * lengths[own].max() for own, _ in same) for same in zip(*plans, strict=True))
    assert in_lockstep <= 1.3 * max(lengths.sum() / ranks, lengths.max())


def test_equal_lengths_keep_the_loaders_batches_and_a_high_fixed_cost_makes_fewer():
    assert [len(own) for own, _ in plan_rounds(np.full(64, 100.0), Budget(800, 48), 1, 2)] == [8] * 4
    lengths = np.array(LENGTHS, float)
    assert len(plan_rounds(lengths, Budget(10**6, 2048))) < len(plan_rounds(lengths, Budget(10**6, 48)))


def test_a_further_cut_is_where_it_saves_most():
    lengths = np.array([90.0, 80, 10, 9])
    assert [part.tolist() for part in split_further([np.arange(4)], lengths, 2)] == [[0, 1], [2, 3]]
    assert len(split_further([np.arange(4)], lengths, 9)) == 4


# Every kind of loader

LOADERS = {
    "shuffled": lambda lite: (shuffled(), None),
    "workers": lambda lite: (shuffled(num_workers=1, persistent_workers=True), None),
    "drop_last": lambda lite: (shuffled(drop_last=True), None),
    "own sampler": lambda lite: (batches_of(sampler=Backwards()), None),
    "batch sampler": lambda lite: (
        batches_of(size=1, batch_sampler=BatchSampler(SequentialSampler(SAMPLES), 4, drop_last=False)),
        None,
    ),
    "distributed sampler": lambda lite: (
        batches_of(sampler=DistributedSampler(SAMPLES, lite.world_size, lite.global_rank)),
        None,
    ),
    "split unevenly": lambda lite: (batches_of(SAMPLES[:10] if lite.global_rank else SAMPLES[10:]), False),
    "stream": lambda lite: (batches_of(Stream(SAMPLES)), None),
    "stream with workers": lambda lite: (batches_of(Stream(SAMPLES), num_workers=1, persistent_workers=True), None),
    "split stream": lambda lite: (batches_of(Stream(SAMPLES[:10] if lite.global_rank else SAMPLES[10:])), False),
}


def compare_with_and_without(kind, by_function, lite):
    found = []
    for regroups in (False, True):
        plain, shard = LOADERS[kind](lite)
        lengths = length_of if by_function else list(map(length_of, plain.dataset))
        loader = lite.setup_dataloaders(plain, shard=shard)
        windows = lite.accumulate(loader, samples=WINDOW, weight=tokens_in, lengths=lengths if regroups else None)
        model = Model()
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
        ids = []
        padded = []
        for window in windows:
            ids.append([])
            for batch in window:
                ids[-1].append([] if loader.is_filler else batch["ids"].tolist())
                padded.append(0 if loader.is_filler else batch["tokens"].numel())
                lite.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            order = loader.gather(torch.cat([batch["ids"] for window in windows for batch in window]))
            inside = [loader.gather(batch["ids"]) for window in windows for batch in window]
            assert next(iter(loader))["tokens"].ndim == 2
        found.append((ids, padded, order.tolist(), sorted(torch.cat(inside).tolist()), model.state_dict()))
    return found


loaders = Cases(
    {
        f"{kind}, {'function' if by_function else 'sequence'}": partial(compare_with_and_without, kind, by_function)
        for kind in LOADERS
        for by_function in (True, False)
        if by_function or "stream" not in kind
    }
)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", loaders)
def test_the_same_windows_weights_and_order_with_less_padding(name, devices):
    ranks = loaders.results(name, devices=devices)
    before, after = ([list(column) for column in zip(*side, strict=True)] for side in zip(*ranks, strict=True))
    assert joined(after[0]) == joined(before[0])
    assert len({tuple(map(len, windows)) for windows in after[0]}) == 1
    assert sum(map(sum, after[1])) < 0.85 * sum(map(sum, before[1]))
    assert max(map(max, after[1])) <= 4 * max(LENGTHS)
    assert after[2] == before[2]
    assert after[3] == before[3]
    assert_close(after[4][0], plain_weights(joined(before[0])), 1e-5)


@pytest.mark.parametrize("lengths", [LENGTHS, length_of], ids=["sequence", "function"])
def test_max_tokens_bounds_all_but_a_single_sample(lengths):
    def run(lite):
        loader = lite.setup_dataloaders(batches_of())
        return ids_by_batch(loader, lite.accumulate(loader, samples=WINDOW, lengths=lengths, max_tokens=60))

    ranks = on_ranks(run, devices=3) if lengths is LENGTHS else on_ranks(run)
    assert joined(ranks) == [list(range(COUNT))[start : start + WINDOW] for start in range(0, COUNT, WINDOW)]
    for batch in (batch for windows in ranks for window in windows for batch in window if len(batch) > 1):
        assert len(batch) * max(LENGTHS[index] for index in batch) <= 60


# Strategies


@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp",
        "mesh:pipeline=2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3")
        ),
    ],
)
def test_forward_backward_under_other_strategies(strategy):
    def run(lite):
        found = []
        for lengths in (LENGTHS, length_of):
            model = Model()
            model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
            loader = lite.setup_dataloaders(batches_of())
            for window in lite.accumulate(loader, samples=WINDOW, weight=tokens_in, lengths=lengths):
                lite.forward_backward(window, partial(loss_of, model), model=model)
                optimizer.step()
                optimizer.zero_grad()
            with lite.whole_weights(model):
                found.append({name: weight.detach().clone() for name, weight in model.named_parameters()})
        return found

    expected = plain_weights(part.tolist() for part in torch.arange(COUNT).split(WINDOW))
    for weights in on_ranks(run, strategy=strategy)[0]:
        assert_close(weights, dict(expected), 1e-5)


def test_ranks_that_step_alone_keep_their_own_samples():
    def run(lite):
        loader = lite.setup_dataloaders(batches_of())
        found = [ids_by_batch(loader, lite.accumulate(loader, samples=WINDOW, lengths=one)) for one in (None, LENGTHS)]
        assert found[0] != found[1]
        assert joined(found[:1]) == joined(found[1:])

    on_ranks(run, strategy="bmuf")


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "devices"), [("ddp", 3), ("mesh:tensor=2", 4), ("mesh:pipeline=2", 4)])
def test_hugging_faces_data_sets_collators_and_models(strategy, devices):
    import datasets
    import transformers

    rows = [sample["tokens"].tolist() for sample in SAMPLES]
    dataset = datasets.Dataset.from_dict({"input_ids": rows, "length": LENGTHS})
    flattening = transformers.DataCollatorWithFlattening()

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes))
        return model, torch.optim.SGD(model.parameters(), lr=0.5)

    def losses_under(lite, data, lengths):
        model, optimizer = lite.setup(*llama())
        loader = lite.setup_dataloaders(DataLoader(data, 4, collate_fn=flattening))
        found = []
        for window in lite.accumulate(loader, samples=WINDOW, lengths=lengths):
            found.append(lite.forward_backward(window, lambda batch: model(**batch).loss, model=model).item())
            optimizer.step()
            optimizer.zero_grad()
        return found

    def run(lite):
        stream = dataset.to_iterable_dataset()
        return losses_under(lite, dataset, dataset["length"]), losses_under(lite, stream, lambda row: row["length"])

    model, optimizer = llama()
    expected = []
    for batch in DataLoader(dataset, WINDOW, collate_fn=flattening):
        loss = model(**batch).loss
        loss.backward()
        expected.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    for losses in on_ranks(run, strategy=strategy, devices=devices)[0]:
        assert_close(losses, expected, 1e-5)


# Resuming, and random numbers


class Augmented:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return SAMPLES[index] | {"id": index + random.random()}


def noisy_steps(lite, make_loader, lengths, state, steps):
    """For each window, every sample's augmented id and a number that the loop has drawn for it."""
    lite.seed_everything(0)
    model = Model()
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
    loader = lite.setup_dataloaders(make_loader())
    if state is not None:
        loader.load_state_dict(state)
    windows = (window for _ in range(3) for window in lite.accumulate(loader, samples=WINDOW, lengths=lengths))
    drawn = []
    for window in islice(windows, steps):
        own = []
        for batch in window:
            noise = torch.rand(len(batch["ids"]))
            own += [] if loader.is_filler else zip(batch["ids"].tolist(), noise.tolist(), strict=True)
            lite.backward(loss_of(model, batch))
        optimizer.step()
        drawn.append(sorted(lite.all_concat(own)))
        state = copy.deepcopy(loader.state_dict())
    return drawn, state


RESUMED = {
    "sequence": (lambda: batches_of(Augmented(), shuffle=True), LENGTHS),
    "sequence and workers": (lambda: batches_of(Augmented(), shuffle=True, num_workers=1), LENGTHS),
    "function": (lambda: batches_of(Augmented(), shuffle=True), length_of),
    "function and workers": (lambda: batches_of(Augmented(), shuffle=True, num_workers=1), length_of),
    "stream": (lambda: batches_of(Stream(SAMPLES)), length_of),
}


def test_a_reproducible_run_resumes_on_another_count_as_if_it_had_no_lengths():
    def run(lite, states, steps, regroups=True):
        return {
            name: noisy_steps(lite, make, lengths if regroups else None, states.get(name), steps)
            for name, (make, lengths) in RESUMED.items()
        }

    whole = on_ranks(run, {}, 5, False, devices=1, reproducible=True)[0]
    first = on_ranks(run, {}, 1, devices=2, reproducible=True)[0]
    rest = on_ranks(run, {name: state for name, (_, state) in first.items()}, 4, devices=3, reproducible=True)[0]
    for name in RESUMED:
        assert first[name][0] + rest[name][0] == whole[name][0], name


@pytest.mark.parametrize("lengths", [LENGTHS, length_of], ids=["sequence", "function"])
def test_a_resume_repeats_the_draws_of_collate_fn_and_of_the_loop(lengths, tmp_path):
    def masking(samples):
        batch = collate(samples)
        return batch | {"tokens": batch["tokens"] * (torch.rand(batch["tokens"].shape) > random.random() / 2)}

    def run(lite, folder, stop):
        lite.seed_everything(0)
        model = Model()
        model.blocks.append(nn.Dropout(0.2))
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
        loader = lite.setup_dataloaders(DataLoader(SAMPLES, 4, shuffle=True, collate_fn=masking))
        saver = lite.autosave(tmp_path / folder, {"model": model, "optimizer": optimizer, "data": loader}, 1)
        for _ in range(loader.epoch, 2):
            for window in lite.accumulate(loader, samples=WINDOW, weight=tokens_in, lengths=lengths):
                lite.forward_backward(window, partial(loss_of, model))
                optimizer.step()
                optimizer.zero_grad()
                saver.step()
                if saver.steps == stop:
                    return None
        return model.state_dict()

    on_ranks(run, "stopped", 2)
    assert_close(on_ranks(run, "stopped", None)[0], on_ranks(run, "whole", None)[0])


def test_ranks_with_lengths_of_their_own_resume_after_an_epochs_last_window():
    def run(lite):
        own = SAMPLES[:10][lite.global_rank :: 2]
        lengths = list(map(length_of, own))
        saved, resumed = lite.setup_dataloaders(batches_of(own), batches_of(own), shard=False)
        for window in lite.accumulate(saved, samples=WINDOW, lengths=lengths):
            list(window)
            resumed.load_state_dict(saved.state_dict())
        return [len(list(lite.accumulate(resumed, samples=WINDOW, lengths=lengths))) for _ in range(2)]

    assert on_ranks(run) == [[0, 1]] * 2


# Refusals


@pytest.fixture
def lite():
    return LightningLite(accelerator="cpu", devices=1)


class OwnIteration(DataLoader):
    def __iter__(self):
        return super().__iter__()


REFUSED = {
    "has 44 entries": (batches_of, {"lengths": LENGTHS[1:]}),
    "one finite number": (batches_of, {"lengths": [-1] * COUNT}),
    "but gave 'length'": (batches_of, {"lengths": "length"}),
    "for each sample": (batches_of, {"lengths": lambda sample: sample["tokens"]}),
    "pass `samples`": (batches_of, {"lengths": LENGTHS, "samples": None}),
    "Pass `lengths` too": (batches_of, {"max_tokens": 100}),
    "max_tokens": (batches_of, {"lengths": LENGTHS, "max_tokens": 0}),
    "must be a function": (lambda: batches_of(Stream(SAMPLES)), {"lengths": LENGTHS}),
    "batch_size=None": (lambda: DataLoader(SAMPLES, None), {"lengths": LENGTHS}),
    "cannot be pickled": (lambda: DataLoader(Stream([lambda: 1]), 4, collate_fn=list), {"lengths": length_of}),
    "of its own": (lambda: OwnIteration(SAMPLES, 4, collate_fn=collate), {"lengths": length_of}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused(lite, words):
    make_loader, arguments = REFUSED[words]
    with pytest.raises(MisconfigurationException, match=words):
        next(iter(lite.accumulate(lite.setup_dataloaders(make_loader()), **{"samples": WINDOW} | arguments)))


def test_ranks_with_other_lengths_are_refused():
    def run(lite):
        lengths = LENGTHS[:: -1 if lite.global_rank else 1]
        list(lite.accumulate(lite.setup_dataloaders(batches_of()), samples=WINDOW, lengths=lengths))

    with pytest.raises(CollectiveError, match="the same `lengths`"):
        on_ranks(run)


def test_a_sampler_that_turns_out_to_split_the_data_needs_shard():
    def run(lite, shard):
        loader = lite.setup_dataloaders(batches_of(sampler=list(range(44))[lite.global_rank :: 2]), shard=shard)
        return ids_by_batch(loader, lite.accumulate(loader, samples=WINDOW, lengths=LENGTHS))

    with pytest.raises(MisconfigurationException, match="shard=False"):
        on_ranks(run, None)
    assert joined(on_ranks(run, False))[0] == list(range(WINDOW))


@pytest.mark.parametrize("lengths", [LENGTHS, length_of], ids=["sequence", "function"])
def test_a_save_inside_a_window_is_refused(lite, lengths):
    loader = lite.setup_dataloaders(batches_of(size=WINDOW))
    window = next(windows := iter(lite.accumulate(loader, samples=WINDOW, lengths=lengths)))
    next(iter(window))
    with pytest.raises(MisconfigurationException, match="middle of"):
        loader.state_dict()
    windows.close()


def test_a_stream_whose_collate_fn_changes_its_samples(lite):
    def popping(samples):
        return [sample.pop("id") for sample in samples]

    loader = lite.setup_dataloaders(DataLoader(Stream(copy.deepcopy(SAMPLES)), 4, collate_fn=popping))
    windows = lite.accumulate(loader, samples=WINDOW, lengths=length_of)
    assert loader.gather([id_ for window in windows for batch in window for id_ in batch]) == list(range(COUNT))


def test_the_progress_bar_shows_the_share_of_padding(lite, capsys):
    def share(batches):
        masks = [batch["attention_mask"] for batch in batches]
        return f"padding {1 - sum(LENGTHS) / sum(mask.numel() for mask in masks):.0%}"

    loader = lite.setup_dataloaders(batches_of())
    assert share(list(lite.progress(loader))) in capsys.readouterr().err
    windows = lite.progress(lite.accumulate(loader, samples=WINDOW, lengths=LENGTHS))
    assert share([batch for window in windows for batch in window]) in capsys.readouterr().err


@pytest.mark.parametrize("devices", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_random_loaders_have_the_same_windows_and_order_with_lengths(devices):
    def run(lite):
        for seed in range(60):
            rng = random.Random(seed)
            count = rng.choice([1, 2, 7, 23, 40])
            data = Subset(range(100), rng.sample(range(100), count))
            unit = rng.choice([0.01, 1, 16_000])  # seconds, tokens, or the samples of a sound
            lengths = {index: unit * int(rng.lognormvariate(2, 1.5)) for index in data}
            size = rng.choice([1, 2, 5])
            options = {"shuffle": True, "drop_last": rng.random() < 0.3}
            samples = rng.choice([1, 2, 5, 16, 64])
            if rng.random() < 0.25:
                options |= {"shuffle": False, "sampler": DistributedSampler(data, lite.world_size, lite.global_rank)}
                samples *= size * devices
            regrouping = {
                "lengths": rng.choice([lengths.get, list(lengths.values())]),
                "max_tokens": rng.choice([None, None, math.ceil(20 * unit)]),
            }
            evaluates = rng.random() < 0.4
            found = []
            for arguments in ({}, regrouping):
                plain = DataLoader(data, size, generator=torch.Generator().manual_seed(seed), **options)
                loader = lite.setup_dataloaders(plain)
                windows, results = [], [torch.arange(0)]
                with torch.set_grad_enabled(not evaluates):
                    for window in lite.accumulate(loader, samples=samples, **arguments):
                        own = []
                        for batch in window:
                            results.append(batch)
                            own += loader.gather(batch).tolist()
                        windows.append(sorted(own))
                found.append((windows, loader.gather(torch.cat(results)).tolist()))
            assert found[0] == found[1], seed

    on_ranks(run, devices=devices)

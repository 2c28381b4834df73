"""`accumulate(lengths=)` beside padded and flattened batches. docs/faster.md gives the method."""

import argparse
import os
from contextlib import nullcontext
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import corpora, steps
from benchmarks.speed import cell, in_own_process, on_ranks
from benchmarks.timing import check_same_weights, interleaved, summary
from lite.data.lengths import LengthPlan, Lengths

TOKENIZER = "distilbert/distilgpt2"
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 8
#: The flattening peer's best of 2, 4, 8 and 16.
FLATTENED_BATCH_SIZE = 4
SMALL_VOCABULARY = 1024
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def decoder(vocabulary=SMALL_VOCABULARY):
    config = transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, use_cache=False, **SIZES)
    return transformers.LlamaForCausalLM(config)


def encoder():
    config = transformers.BertConfig(vocab_size=SMALL_VOCABULARY, **SIZES, **NO_DROPOUT)
    return transformers.BertForSequenceClassification(config)


def pretrained():
    return transformers.AutoModelForSequenceClassification.from_pretrained(PRETRAINED, **NO_DROPOUT).train()


def padded(samples):
    def column(name, padding):
        return pad_sequence([torch.tensor(sample[name]) for sample in samples], True, padding)

    ids = column("input_ids", -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": column("labels", -100)}


def with_classes(samples):
    return padded(samples) | {"labels": torch.tensor([len(sample["input_ids"]) % 2 for sample in samples])}


def count_labels(batch):
    labels = batch["labels"]
    return len(labels) if labels.ndim == 1 else (labels[:, 1:] != -100).sum().item()


class Work(NamedTuple):
    model: Any
    samples: list
    collate_fn: Any = padded
    window: int = 64

    def parts(self, device, **options):
        model = steps.seeded(self.model).to(device)
        loader = DataLoader(self.samples, **{"batch_size": BATCH_SIZE, "collate_fn": self.collate_fn} | options)
        return model, steps.adamw(model.parameters()), loader

    @property
    def lengths(self):
        return [len(sample["input_ids"]) for sample in self.samples]

    @property
    def padding(self):
        """Its share in the shuffled batches."""
        batches = np.reshape(self.lengths, (-1, BATCH_SIZE))
        return 1 - batches.sum() / (BATCH_SIZE * batches.max(axis=1).sum())


# Each side returns a function that trains on the next window, and one that gives the weights.


def under_lite(lite, work, regroups=True, **setup_options):
    model, optimizer, loader = work.parts(lite.device)
    model, optimizer = lite.setup(model, optimizer, **setup_options)
    loader = lite.setup_dataloaders(loader)
    lengths = work.lengths if regroups else None
    windows = iter(lite.accumulate(loader, samples=work.window, weight=count_labels, lengths=lengths))

    def step():
        for batch in next(windows):
            lite.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()

    def weights():
        with lite.whole_weights(model):
            return [weight.detach().clone() for weight in model.parameters()]

    return step, weights


def by_hand(lite, work, model, optimizer, loader, backward, no_sync, batch_size=BATCH_SIZE):
    """The same gradient without Lite: one count of the labels and one all-reduce of gradients for each window."""
    batches = iter(loader)

    def step():
        window = list(islice(batches, work.window // (batch_size * lite.world_size)))
        counts = [count_labels(batch) for batch in window]
        total = torch.tensor(sum(counts))
        if lite.world_size > 1:
            dist.all_reduce(total)
        for batch, count in zip(window, counts, strict=True):
            with nullcontext() if batch is window[-1] else no_sync(model):
                backward(model(**batch).loss * (count * lite.world_size / total.item()))
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: [one.full_tensor() if isinstance(one, DTensor) else one for one in model.parameters()]


rivals = cache(steps.rivals)


def under_fabric(lite, work):
    fabric, _ = rivals(lite)
    model, optimizer, loader = work.parts(lite.device)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(loader)
    return by_hand(lite, work, model, optimizer, loader, fabric.backward, fabric.no_backward_sync)


def under_accelerate(lite, work, batch_size=BATCH_SIZE, **options):
    _, accelerator = rivals(lite)
    parts = accelerator.prepare(*work.parts(lite.device, batch_size=batch_size, **options))
    return by_hand(lite, work, *parts, accelerator.backward, accelerator.no_sync, batch_size)


def flattening(lite, work):
    return under_accelerate(lite, work, FLATTENED_BATCH_SIZE, collate_fn=transformers.DataCollatorWithFlattening())


def under_fsdp2(lite, work):
    """Fabric's and Accelerate's FSDP need a GPU, so the peer is the engine itself."""
    model, _, loader = work.parts(lite.device, sampler=DistributedSampler(work.samples, shuffle=False))
    mesh = dist.init_device_mesh(lite.device.type, (lite.world_size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    loader = ({name: value.to(lite.device) for name, value in batch.items()} for batch in loader)
    return by_hand(lite, work, model, steps.adamw(model.parameters()), loader, torch.Tensor.backward, nullcontext)


def race(lite, work, builders):
    """Lite's time over each other side's, window by window."""
    sides = {name: build(lite, work) for name, build in builders.items()}
    rounds = len(work.samples) // work.window - 1
    times = interleaved({name: step for name, (step, _) in sides.items()}, rounds, partial(steps.settle, lite.device))
    check_same_weights({name: weights() for name, (_, weights) in sides.items()}, 2e-5)
    rows = {f"against {name}": summary(times, name)["Lite"] for name in sides if name != "Lite"}
    return {f"{work.padding:.0%} padding, {name}": row for name, row in rows.items()}


def planning(lite, work, ranks=1024, rounds=20):
    """One rank's plan of a window, beside a step on a rank's four samples of the transformer in `benchmarks.speed`."""
    lengths = Lengths(work.lengths, None, DataLoader(work.samples, BATCH_SIZE), lite._lite_job, across_ranks=True)
    indices = torch.randperm(len(work.samples))  # as the dealer holds a shuffled order
    make, shape = steps.WORK["transformer"]
    model = make().to(lite.device)
    optimizer = steps.adamw(model.parameters())
    batch = torch.randn(shape, device=lite.device)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def plan():
        LengthPlan(turns=ranks, per_step=BATCH_SIZE, window=len(indices), lengths=lengths).add_window(indices)

    times = interleaved({"step": step, "plan": plan}, rounds, partial(steps.settle, lite.device))
    return {f"{len(indices)} samples on {ranks} ranks, against a step": summary(times, "step")["plan"]}


def cases(accelerator):
    """For each name, a function that makes the work, and one that measures it."""
    tokenizer = cache(transformers.AutoTokenizer.from_pretrained)
    docstrings = cache(corpora.docstrings)
    pair = min(2, torch.cuda.device_count()) if accelerator == "cuda" else 2

    def text(windows, model=decoder, corpus=docstrings, **options):
        return Work(model, corpora.drawn(corpus(), 64 * windows, tokenizer(TOKENIZER), SMALL_VOCABULARY), **options)

    def for_pretrained():
        return Work(pretrained, corpora.drawn(docstrings(), 64 * 4, tokenizer(PRETRAINED)), with_classes)

    def instructions():
        samples = corpora.drawn(corpora.instructions(), 32 * 4, tokenizer(TOKENIZER))
        return Work(partial(decoder, len(tokenizer(TOKENIZER))), samples, window=32)

    def equal():
        return Work(decoder, corpora.of_equal_length(text(32).samples, 64 * 16))

    def against(peers, devices=pair, strategy="ddp", **options):
        builders = {"Lite": partial(under_lite, **options)} | peers
        return lambda work: on_ranks(accelerator, devices, race, work, builders, strategy=strategy)

    padding = {"Accelerate": under_accelerate}
    flattened = {"flattening": flattening}
    return {
        "decoder": (partial(text, 7), against(padding | {"Fabric": under_fabric})),
        "decoder, fsdp": (partial(text, 7), against({"FSDP2": under_fsdp2}, strategy="fsdp")),
        "decoder, one rank": (partial(text, 5), against(padding | flattened, devices=1)),
        # The peer's time depends on how unevenly its ranks draw, so this takes more windows.
        "flattening": (partial(text, 21), against(flattened)),
        "instructions": (instructions, against(flattened, keep_logits=False)),
        "other corpus": (partial(text, 6, corpus=corpora.reference), against(padding | flattened)),
        "encoder": (partial(text, 5, encoder, collate_fn=with_classes), against(padding)),
        "pretrained encoder": (for_pretrained, against(padding)),
        "equal lengths": (equal, against({"no lengths": partial(under_lite, regroups=False)})),
        "planning": (lambda: Work(None, (text(32).samples * 2)), partial(on_ranks, accelerator, 1, planning)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", help="run these cases")
    args, _ = parser.parse_known_args()  # `make bench` gives every benchmark the same arguments
    os.environ |= {"LITE_SHARED_MEMORY": "0", "TOKENIZERS_PARALLELISM": "false"}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, (make_work, measure) in cases(args.accelerator).items():
        if args.only is None or name in args.only:
            rows = in_own_process(partial(measure, make_work()))
            print(f"lengths, {name}: {' | '.join(cell(side, row) for side, row in rows.items())}", flush=True)


if __name__ == "__main__":
    main()

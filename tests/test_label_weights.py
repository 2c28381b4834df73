"""A transformers model that is called with `labels` gets the gradient of the whole step, with no `weight=`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, default_collate

from lite import LightningLite, MisconfigurationException
from lite.strategies import MeshStrategy
from tests.support import Cases, assert_close, on_ranks
from tests.test_keep_logits import FAMILIES, build, gradients

CAUSAL = "LlamaForCausalLM"
LENGTHS = [20, 20, 2, 3, 9, 1, 20, 4, 2]


def samples(name=CAUSAL):
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in LENGTHS:
        tokens = torch.randint(3, 50, (20,), generator=generator)
        mask = (torch.arange(20) < length).long()
        labels = (tokens % 2 if "Classification" in name else tokens).where(mask == 1, -100)
        rows.append(
            {"input_ids": tokens, "attention_mask": mask, "labels": labels[2] if "Sequence" in name else labels}
        )
    return rows


def own_loss(model, batch):
    return model(**batch).loss


def with_labels_made_in_the_loop(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model(batch["input_ids"], batch["attention_mask"], labels=labels).loss


def one_process(name=CAUSAL, size=9):
    model = build(name)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in DataLoader(samples(name), size):
        own_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def prepared(lite, name=CAUSAL, rows=None):
    model = build(name)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    return model, optimizer, lite.setup_dataloaders(DataLoader(rows or samples(name), 2))


def in_windows(lite, name=CAUSAL, loss_of=own_loss, steps=5, rows=None):
    model, optimizer, loader = prepared(lite, name, rows)
    for window in lite.accumulate(loader, steps):
        lite.forward_backward(window, lambda batch: loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def bare(lite, backward, loss_of=own_loss):
    model, optimizer, loader = prepared(lite)
    for batch in loader:
        backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize(
    "name",
    [
        CAUSAL,
        "BartForCausalLM",
        "BertForMaskedLM",
        "T5ForConditionalGeneration",
        "BertForTokenClassification",
        "BertForSequenceClassification",
    ],
)
def test_a_window_is_weighted_by_the_labels_that_the_model_counts(name, monkeypatch):
    monkeypatch.setitem(FAMILIES, "BartForCausalLM", FAMILIES["BartForConditionalGeneration"])
    assert_close(in_windows(LightningLite("cpu"), name), one_process(name), 1e-6)


def test_labels_that_are_made_from_the_padding_mask():
    rows = [{key: value for key, value in row.items() if key != "labels"} for row in samples()]
    assert_close(in_windows(LightningLite("cpu"), loss_of=with_labels_made_in_the_loop, rows=rows), one_process(), 1e-6)


def test_an_evaluated_window_gives_the_mean_over_its_labels():
    lite = LightningLite("cpu")
    model, _, loader = prepared(lite)
    with torch.no_grad():
        (loss,) = [lite.forward_backward(one, lambda batch: model(**batch).loss) for one in lite.accumulate(loader, 5)]
        assert_close(loss, own_loss(build(), default_collate(samples())), 1e-6)


def test_what_cannot_be_counted_is_refused():
    def with_a_prompt(model, batch):
        return model(**batch | {"labels": batch["labels"].where(batch["input_ids"] > 20, -100)}).loss

    def twice(model, batch):
        return own_loss(model, batch) + with_a_prompt(model, batch)

    for loss_of, message in [(with_a_prompt, "not those of the batch"), (twice, "several calls")]:
        with pytest.raises(MisconfigurationException, match=f"{message}.*`weight=`"):
            in_windows(LightningLite("cpu"), loss_of=loss_of)


def test_a_loss_of_an_unknown_kind_is_refused_until_the_script_says_what_it_is():
    def gradient(**options):
        lite = LightningLite("cpu")
        model = lite.setup(build("BertForPreTraining"))
        for window in lite.accumulate([default_collate(samples()[:2])] * 2, 2):
            for batch in window:
                lite.backward(model(**batch, next_sentence_label=torch.tensor([0, 1])).loss, **options)
        return gradients(model)

    assert_close(gradient(rescale=True), {name: one / 2 for name, one in gradient(rescale=False).items()}, 1e-6)
    with pytest.raises(MisconfigurationException, match="loss of BertForPreTraining"):
        gradient()


class OwnForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        return transformers.modeling_outputs.CausalLMOutput(self.loss_of(logits.transpose(1, 2), labels))


def with_its_own_loss(loss_of):
    model = OwnForCausalLM(build().config).eval()
    model.load_state_dict(build().state_dict())
    model.loss_of = loss_of
    return model


def window_gradients(model, loss_of=own_loss, **window):
    lite = LightningLite("cpu")
    model = lite.setup(model)
    for batches in lite.accumulate(lite.setup_dataloaders(DataLoader(samples(), 3)), **window or {"steps": 3}):
        lite.forward_backward(batches, lambda batch: loss_of(model, batch))
    return list(gradients(model).values())


def plain_gradients(model, loss_of=own_loss):
    loss_of(model, default_collate(samples())).backward()
    return list(gradients(model).values())


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[..., :-1], labels[:, 1:], **options)


def test_a_models_own_loss_is_weighted_if_it_counts_as_its_name_says():
    assert_close(window_gradients(with_its_own_loss(shifted)), plain_gradients(build()), 1e-6)


@pytest.mark.parametrize(
    "loss_of",
    [
        F.cross_entropy,
        lambda logits, labels: shifted(logits, labels, reduction="none").mean(),
        lambda logits, labels: shifted(logits, labels, weight=torch.arange(101.0)),
        lambda logits, labels: shifted(logits, labels) + F.cross_entropy(logits[..., :-2], labels[:, 2:]),
        lambda logits, labels: logits.logsumexp(1).mean(),
    ],
    ids=["unshifted", "by position", "class weights", "two losses", "no cross-entropy"],
)
def test_a_model_that_counts_otherwise_is_refused_unless_its_batch_is_the_whole_step(loss_of):
    with pytest.raises(MisconfigurationException, match=r"OwnForCausalLM is not one mean.*`weight=`"):
        window_gradients(with_its_own_loss(loss_of))
    assert window_gradients(with_its_own_loss(loss_of), samples=3)


def from_the_logits(model, batch):
    """A mean over samples, in a call that has labels only because the batch does."""
    return model(**batch).logits[:, 0].logsumexp(-1).mean()


def preference(model, batch):
    return from_the_logits(model, batch) - from_the_logits(model, {key: one.flip(1) for key, one in batch.items()})


def with_a_penalty(model, batch):
    return own_loss(model, batch) + 0 * from_the_logits(model, batch | {"labels": batch["input_ids"]})


@pytest.mark.parametrize("loss_of", [from_the_logits, preference, with_a_penalty])
def test_only_a_call_whose_own_loss_is_used_counts(loss_of):
    assert_close(window_gradients(build(), loss_of), plain_gradients(build(), loss_of), 1e-6)


#: Each is another function of the model's loss in each batch.
NO_MEANS = {
    "a preference": lambda model, batch: -F.logsigmoid(0.1 * (4 - own_loss(model, batch))),
    "a sum": lambda model, batch: own_loss(model, batch) * int(batch["attention_mask"].sum()),
    "a reward": lambda model, batch: own_loss(model, batch) * batch["input_ids"].float().mean(),
}


@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_is_no_multiple_of_the_models_is_refused_until_it_has_a_weight(name):
    with pytest.raises(MisconfigurationException, match=r"not the same multiple.*`weight=`"):
        in_windows(LightningLite("cpu"), loss_of=NO_MEANS[name])
    plain = build()
    sum(NO_MEANS[name](plain, batch) / 3 for batch in DataLoader(samples(), 3)).backward()
    weighted = window_gradients(build(), NO_MEANS[name], steps=3, weight=lambda batch: len(batch["labels"]))
    assert_close(weighted, list(gradients(plain).values()), 1e-5)


def test_a_multiple_of_the_models_loss_is_weighted_by_labels_whatever_is_added():
    scale = torch.ones((), requires_grad=True)

    def loss_of(model, batch):
        return own_loss(model, batch) / 3 * (3 * scale) + 0 * from_the_logits(model, batch)

    assert_close(in_windows(LightningLite("cpu"), loss_of=loss_of), one_process(), 1e-6)
    assert in_windows(LightningLite("cpu", precision="bf16-true"), loss_of=loss_of)


def test_an_evaluation_counts_as_the_training_before_it_did():
    lite = LightningLite("cpu")
    model, _, loader = prepared(lite)

    def mean(loss_of):
        (loss,) = [lite.forward_backward(one, partial(loss_of, model)) for one in lite.accumulate(loader, 5)]
        return loss

    mean(preference)
    with torch.no_grad():
        for loss_of in (preference, own_loss):
            assert_close(mean(loss_of), loss_of(build(), default_collate(samples())), 1e-6)


def test_a_learned_prompt():
    peft = pytest.importorskip("peft")

    def prompted():
        return peft.get_peft_model(build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    assert_close(window_gradients(prompted()), plain_gradients(prompted()), 1e-6)


def test_a_mean_ctc_loss_is_weighted_by_samples():
    def speech():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 0, "conv_dim": [4], "conv_stride": [1], "conv_kernel": [1]}
        config = transformers.Wav2Vec2Config(vocab_size=50, ctc_loss_reduction="mean", **sizes)
        return transformers.Wav2Vec2ForCTC(config).eval()

    def loss_of(model, batch):
        return model(batch["input_ids"].float(), labels=batch["labels"][:, :5]).loss

    assert_close(window_gradients(speech(), loss_of), plain_gradients(speech(), loss_of), 1e-4)


def with_a_divisor(lite, over_ranks, factor=1):
    model, optimizer, loader = prepared(lite)
    for window in lite.accumulate(loader, 5):
        count = sum(0 if loader.is_filler else (batch["labels"][:, 1:] != -100).sum() for batch in window)
        count = lite.all_reduce(count, reduce_op="sum") if over_ranks else count
        for batch in window:
            loss = model(**batch, num_items_in_batch=count).loss
            lite.backward(loss if factor == 1 else loss * factor)
        optimizer.step()
    return lite.full_state_dict(model)


def regrouped(lite):
    def unpadded(rows):
        longest = max(row["attention_mask"].sum() for row in rows)
        return {key: value[:, :longest] for key, value in default_collate(rows).items()}

    model = build()
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5), keep_logits=False)
    loader = lite.setup_dataloaders(DataLoader(samples(), 2, collate_fn=unpadded))
    for window in lite.accumulate(loader, samples=8, lengths=LENGTHS):
        lite.forward_backward(window, lambda batch: own_loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


#: Each with the number of samples in a step. The last step has a filler.
LOOPS = {
    "a window": (in_windows, 9),
    "windows of one batch": (lambda lite: in_windows(lite, steps=1), 4),
    "regrouped by length, without logits": (regrouped, 8),
    "a bare loop": (lambda lite: bare(lite, lite.backward), 4),
    "a plain backward": (lambda lite: bare(lite, torch.Tensor.backward), 4),
    "the window's count as divisor": (lambda lite: with_a_divisor(lite, over_ranks=True), 9),
    "the rank's count as divisor": (lambda lite: with_a_divisor(lite, over_ranks=False), 9),
}
loops = Cases({name: loop for name, (loop, _) in LOOPS.items()})


@pytest.mark.parametrize("name", loops)
def test_two_ranks_train_one_processs_weights(name):
    assert_close(loops.results(name), [one_process(size=LOOPS[name][1])] * 2, 1e-6)


def test_two_ranks_weight_a_preference_loss_by_samples():
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in DataLoader(samples(), 4):
        preference(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(on_ranks(lambda lite: bare(lite, lite.backward, preference)), [model.state_dict()] * 2, 1e-6)


@pytest.mark.slow
def test_ddp_that_looks_for_unused_parameters_hides_which_output_is_used():
    def run(lite):
        weights = bare(lite, lite.backward)
        with pytest.raises(MisconfigurationException, match=r"joined the model's outputs.*rescale=True"):
            bare(lite, lite.backward, from_the_logits)
        return weights

    assert_close(on_ranks(run, strategy="ddp_find_unused_parameters_true"), [one_process(size=4)] * 2, 1e-6)


def test_a_script_that_weights_by_tokens_itself_is_refused():
    def run(lite):
        def weighted(model, batch):
            count = (batch["labels"] != -100).sum()
            return own_loss(model, batch) * count / lite.all_reduce(count.float())

        with pytest.raises(MisconfigurationException, match="rescale=False"):
            with_a_divisor(lite, over_ranks=True, factor=2)
        with pytest.raises(MisconfigurationException, match="rescale=False"):
            bare(lite, lite.backward, weighted)

    on_ranks(run)


def test_two_ranks_refuse_a_preference_loss_on_the_models_own():
    def run(lite):
        for backward in (lite.backward, torch.Tensor.backward):
            with pytest.raises(MisconfigurationException, match="not the same multiple"):
                bare(lite, backward, NO_MEANS["a preference"])

    on_ranks(run)


@pytest.mark.slow
def test_a_pipeline_of_sharded_stages():
    assert_close(on_ranks(in_windows, strategy=MeshStrategy(pipeline=2), devices=4), [one_process()] * 4, 1e-6)


@pytest.mark.slow
def test_a_model_that_is_compiled_whole():
    lite = LightningLite("cpu")
    model = lite.setup(torch.compile(build(num_hidden_layers=0), backend="eager", fullgraph=True))
    for window in lite.accumulate(DataLoader(samples(), 3), 3):
        for batch in window:
            lite.backward(own_loss(model, batch))
    plain = build(num_hidden_layers=0)
    own_loss(plain, default_collate(samples())).backward()
    assert_close(list(gradients(model).values()), list(gradients(plain).values()), 1e-6)


@pytest.mark.slow
def test_compiled_code_that_hides_what_is_counted_is_refused():
    with pytest.raises(MisconfigurationException, match="cannot be watched"):
        window_gradients(torch.compile(with_its_own_loss(shifted), backend="eager"))
    with pytest.raises(MisconfigurationException, match="joined the model's outputs"):
        window_gradients(torch.compile(build(num_hidden_layers=0), backend="aot_eager"), from_the_logits)


@pytest.mark.slow
def test_a_model_with_compiled_blocks():
    model = build()
    for block in model.model.layers:
        block.compile(backend="eager", fullgraph=True)
    assert_close(window_gradients(model), plain_gradients(build()), 1e-6)

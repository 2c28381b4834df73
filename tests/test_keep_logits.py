"""`keep_logits=False` gives the loss and the gradients of the plain model, or refuses."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lite import LightningLite, MisconfigurationException
from lite.strategies import MeshStrategy
from tests.device_waits import device_waits
from tests.support import assert_close, on_ranks

WORDS = 101
DECODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
FAMILIES = {
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER | {"final_logit_softcapping": 0.5},
    "GraniteForCausalLM": DECODER | {"logits_scaling": 0.25},
    "PhiForCausalLM": DECODER,  # its output layer has a bias
    "BertForMaskedLM": DECODER,
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
}


def build(name="LlamaForCausalLM", **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=WORDS, **FAMILIES.get(name, DECODER) | settings)).eval()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def batch(length=90):
    """More labels than one chunk takes."""
    tokens = torch.randint(1, WORDS, (3, length), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    labels[0, : length // 2] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def outcome(model, **inputs):
    loss = model(**batch() | inputs).loss
    (3 * loss).backward()
    return loss.detach(), gradients(model)


def without_logits(model, **options):
    return LightningLite("cpu", **options).setup(model, keep_logits=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_the_gradients_are_the_models_own(name):
    assert_close(outcome(without_logits(build(name))), outcome(build(name)), 1e-5)


@pytest.mark.parametrize("inputs", [{"num_items_in_batch": 7}, {"shift_labels": batch()["labels"]}])
def test_the_arguments_of_the_loss_apply(inputs):
    assert_close(outcome(without_logits(build()), **inputs), outcome(build(), **inputs), 1e-4)


def test_a_batch_without_labels_has_gradients_of_zero():
    loss, found = outcome(without_logits(build()), labels=torch.full((3, 90), -100))
    assert loss.isnan()
    assert found.keys() == outcome(build())[1].keys()
    assert not any(gradient.any() for gradient in found.values())


def test_a_second_backward_adds_the_same_gradients():
    model = without_logits(build())
    loss = model(**batch()).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    assert_close(gradients(model), outcome(build())[1], 1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_half_precision(precision):
    plain = LightningLite("cpu", precision=precision).setup(build())
    assert_close(outcome(without_logits(build(), precision=precision)), outcome(plain), 2e-2)


def test_only_a_chunk_of_the_labelled_tokens_has_logits_at_a_time():
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.mm.default and result.shape[1] == WORDS:
                rows.append(len(result))
            return result

    model = without_logits(build())
    with Watch():
        outcome(model)
    assert max(rows) == 128
    assert sum(rows) == (batch()["labels"][:, 1:] != -100).sum()


def test_a_steady_call_reads_the_labels_only_before_its_forward():
    model = without_logits(build())
    outcome(model)
    inputs = batch()
    with device_waits() as waits:
        model(**inputs).loss.backward()
    own = [wait for wait in waits if " at lite/" in wait]
    assert len(own) == 1 and "host_copy.py" in own[0]


def test_a_model_that_counts_other_labels_than_its_name_says():
    def unshifted(model):
        model.loss_function = lambda logits, labels, **_: nn.CrossEntropyLoss()(logits.view(-1, WORDS), labels.view(-1))
        return model

    assert_close(outcome(without_logits(unshifted(build()))), outcome(unshifted(build())), 1e-5)


def test_the_logits_refuse_use_and_other_calls_have_them():
    model, plain = without_logits(build()), build()
    logits = model(**batch()).logits
    for use in (lambda: logits.argmax(-1), lambda: logits[:, 1:], lambda: torch.softmax(logits, -1), logits.float):
        with pytest.raises(MisconfigurationException, match="without `labels`"):
            use()
    tokens = batch(5)["input_ids"]
    assert_close(model(tokens).logits, plain(tokens).logits)
    assert_close(model.generate(tokens, max_new_tokens=3), plain.generate(tokens, max_new_tokens=3))
    with torch.inference_mode():
        assert_close(model(**batch()).loss, plain(**batch()).loss, 1e-5)
    assert b"lite" not in pickle.dumps(model.module)
    assert_close(copy.deepcopy(model.module)(**batch()).logits, plain(**batch()).logits)


def test_what_cannot_be_reproduced_is_refused():
    with pytest.raises(MisconfigurationException, match="no transformers model"):
        without_logits(nn.Linear(1, 1))
    model = without_logits(build())
    with pytest.raises(MisconfigurationException, match="label 101 is outside"):
        outcome(model, labels=torch.full((3, 90), WORDS))
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    with pytest.raises(MisconfigurationException, match="uses them for `logsumexp`"):
        outcome(model)
    model.loss_function = lambda logits, labels, **_: nn.CrossEntropyLoss(label_smoothing=0.1)(logits[0], labels[0])
    with pytest.raises(MisconfigurationException, match="no plain mean"):
        outcome(model)


def test_peft():
    peft = pytest.importorskip("peft")

    def adapted(targets=("q_proj",), **options):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, **options)
        return peft.get_peft_model(build(), config)

    for options in ({}, {"modules_to_save": ["lm_head"]}):
        assert_close(outcome(without_logits(adapted(**options))), outcome(adapted(**options)), 1e-5)
    with pytest.raises(MisconfigurationException, match="more than a plain"):
        without_logits(adapted(["lm_head"]))


def test_it_runs_on_fake_tensors():
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss, found = outcome(LightningLite("cpu").setup(build(), move_to_device=False, keep_logits=False))
    assert loss.shape == ()
    assert found["lm_head.weight"].shape == (WORDS, 16)


@pytest.mark.slow
def test_a_compiled_model():
    model = without_logits(torch.compile(build("Gemma2ForCausalLM"), backend="aot_eager"))
    assert_close(outcome(model), outcome(build("Gemma2ForCausalLM")), 1e-5)


def trained(lite, name, keep_logits):
    model = build(name)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5), keep_logits=keep_logits)
    losses = []
    for window in lite.accumulate([batch()] * 4, 2):
        losses.append(lite.forward_backward(window, lambda inputs: model(**inputs).loss))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses.append(model(**batch()).loss)
    return losses, lite.full_state_dict(model)


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [
        (lambda: MeshStrategy(tensor=2), 2),
        pytest.param(lambda: "ddp", 2, marks=pytest.mark.slow),
        pytest.param(lambda: "fsdp", 2, marks=pytest.mark.slow),
        pytest.param(lambda: "deepspeed_stage_3", 2, marks=pytest.mark.slow),
        pytest.param(lambda: MeshStrategy(pipeline=2), 2, marks=pytest.mark.slow),
        pytest.param(lambda: MeshStrategy(tensor=2), 4, marks=pytest.mark.slow),
    ],
    ids=["tensor", "ddp", "fsdp", "stage 3", "pipeline", "tensor and shard"],
)
def test_the_strategies_train_one_processs_weights(strategy, devices):
    names = ["Gemma2ForCausalLM", "PhiForCausalLM"]
    expected = [trained(LightningLite("cpu"), name, True) for name in names]
    found = on_ranks(lambda lite: [trained(lite, name, False) for name in names], strategy=strategy(), devices=devices)
    assert_close(found, [expected] * devices, 1e-5)


@pytest.mark.slow
def test_fsdp_under_a_mixed_precision():
    expected = trained(LightningLite("cpu", precision="bf16-mixed"), "PhiForCausalLM", True)
    found = on_ranks(trained, "PhiForCausalLM", False, strategy="fsdp", precision="bf16-mixed")
    assert_close(found, [expected] * 2, 5e-3)

"""The example on a tiny Llama that is built here, so that nothing is downloaded."""

import json
import os
import runpy
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lite.checkpoint import AutoSaver
from lite.cli import main
from tests.conformance.mesh_models import slow
from tests.support import ROOT, assert_close, forked

EXAMPLE = runpy.run_path(ROOT / "examples" / "finetune_lm.py")
WORDS = ["end", "user", "assistant", "one", "two", "three", "four", "five"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
ANSWERS = {"one": "two three four five", "two": "three four five", "four": "five"}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, tie_word_embeddings=True)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    with open(folder / "data.jsonl", "w") as file:
        for ask, answer in [*ANSWERS.items()] * 5:
            messages = [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    return folder


def finetune(hub, folder, strategy, devices=2, *flags):
    options = {"model": hub, "data": hub / "data.jsonl", "folder": folder, "prompt": "one", "lr": 0.003, "steps": 12}
    args = EXAMPLE["parse"]([*flags, *(f"--{name}={value}" for name, value in options.items())])
    return forked(strategy, devices).launch(EXAMPLE["finetune"], args)


def published_reply(hub, folder, qlora=False):
    model = EXAMPLE["load_model"](hub if qlora else folder / "model", qlora, "cpu")
    if qlora:
        model = PeftModel.from_pretrained(model, folder / "model")
    return EXAMPLE["reply"](model, AutoTokenizer.from_pretrained(folder / "model"), "one", 20)


@pytest.fixture(scope="module")
def under_ddp(hub, tmp_path_factory):
    return finetune(hub, tmp_path_factory.mktemp("ddp"), "ddp")


def test_the_model_learns_the_answers(under_ddp):
    losses, text = under_ddp
    assert len(losses) == 12 and losses[-1] < losses[0] / 2
    assert text == ANSWERS["one"]


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [
        ("fsdp", 2),
        pytest.param("deepspeed_stage_3", 2, marks=pytest.mark.slow),
        pytest.param("mesh:shard=2,tensor=2", 4, marks=slow),
        pytest.param("mesh:shard=2,pipeline=2", 4, marks=slow),
    ],
)
def test_sharded_training_gives_the_same_losses_and_text(strategy, devices, hub, tmp_path, under_ddp):
    losses, text = finetune(hub, tmp_path, strategy, devices)
    assert_close(losses, under_ddp[0], 1e-4)
    assert text == under_ddp[1] == published_reply(hub, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "flags"), [("mesh:tensor=2", []), ("fsdp", ["--qlora"])])
def test_a_killed_run_resumes_and_publishes_what_it_trained(strategy, flags, hub, tmp_path, monkeypatch):
    def step_or_die(saver, step=AutoSaver.step):
        if saver.steps == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        step(saver)

    losses, text = finetune(hub, tmp_path / "whole", strategy, 2, *flags)
    with monkeypatch.context() as patches, pytest.raises(Exception, match="SIGKILL"):
        patches.setattr(AutoSaver, "step", step_or_die)
        finetune(hub, tmp_path, strategy, 2, *flags)
    assert not (tmp_path / "model").exists()
    assert finetune(hub, tmp_path, strategy, 2, *flags) == (losses[5:], text)
    assert published_reply(hub, tmp_path, qlora=bool(flags)) == text
    assert text.endswith("four five")  # it has learned something
    assert main(["export", str(tmp_path / "checkpoints" / "step-000000012.ckpt"), str(tmp_path / "exported")]) == 0
    (published,) = (tmp_path / "model").glob("*.safetensors")
    assert_close(load_file(tmp_path / "exported" / published.name), load_file(published))

"""PEFT's LoRA on the real distilgpt2: training, merging and exporting give plain PyTorch's files."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from torch.utils.data import DataLoader
from transformers import GPT2LMHeadModel

from tests.conformance.plain import Plain
from tests.support import assert_close, on_ranks

TOKENS = torch.randint(1000, (4, 6), generator=torch.Generator().manual_seed(0))
GLOBAL_BATCH = 2
ADAPTED = "transformer.h.0.attn.c_attn.weight"


def finetune(lite, pretrained, folder):
    """Returns the logits before and after the merge."""
    # At this rank one matrix of each adapter is above DeepSpeed's persistence threshold, and the other below.
    config = LoraConfig(r=64, lora_alpha=64, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    with lite.init_module():
        model = GPT2LMHeadModel.from_pretrained(pretrained, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        torch.manual_seed(0)
        model = get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, optimizer = lite.setup(model, torch.optim.SGD(trained, lr=0.1))
    model.train()
    for tokens in lite.setup_dataloaders(DataLoader(TOKENS, GLOBAL_BATCH // lite.world_size)):
        lite.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        before = model(input_ids=TOKENS[:1]).logits
    with lite.whole_weights(model):
        if lite.is_global_zero:
            model.save_pretrained(folder / "adapter")
        model.merge_adapter()
    with torch.no_grad():
        after = model(input_ids=TOKENS[:1]).logits
    with lite.whole_weights(model):
        model.unmerge_adapter()
        merged = model.merge_and_unload()
        if lite.is_global_zero:
            merged.save_pretrained(folder / "merged")
    return before, after


def assert_same_weights(path, expected_path):
    with safe_open(path, "pt") as found, safe_open(expected_path, "pt") as expected:
        names = expected.keys()
        assert found.keys() == names
        for name in names:
            weight = found.get_tensor(name)
            if not weight.equal(expected.get_tensor(name)):  # much quicker, and true of the frozen ones
                assert_close(weight, expected.get_tensor(name), 1e-5)


@pytest.fixture(scope="module")
def pretrained():
    try:
        return Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).parent
    except OSError:
        pytest.skip("distilgpt2 is not in the hub's cache, where `make slow-test` puts it")


@pytest.fixture(scope="module")
def plain(pretrained, tmp_path_factory):
    """Plain PyTorch's folder and logits."""
    folder = tmp_path_factory.mktemp("plain")
    logits, _ = finetune(Plain(), pretrained, folder)
    yield folder, logits
    shutil.rmtree(folder)


def test_the_training_moves_the_merged_weights_by_far_more_than_the_tolerance(plain, pretrained):
    folder, _ = plain
    with safe_open(folder / "merged/model.safetensors", "pt") as merged:
        change = merged.get_tensor(ADAPTED) - GPT2LMHeadModel.from_pretrained(pretrained).state_dict()[ADAPTED]
    assert change.abs().max() > 1e-3


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_lora_trains_merges_and_exports_plain_pytorchs_weights(strategy, plain, pretrained, tmp_path):
    folder, logits = plain
    for before, after in on_ranks(finetune, pretrained, tmp_path, strategy=strategy):
        assert_close([before, after], [logits, logits], 2e-3)  # they are about -100
    for file in ("adapter/adapter_model.safetensors", "merged/model.safetensors"):
        assert_same_weights(tmp_path / file, folder / file)
    shutil.rmtree(tmp_path)  # pytest would keep these 330 MB

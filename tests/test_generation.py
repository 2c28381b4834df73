"""transformers' `generate` and key-value caches on sharded models."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from lite import MisconfigurationException
from lite.strategies import FSDPStrategy
from tests.conformance.mesh_models import llama, tokens
from tests.conformance.plain import Plain
from tests.support import assert_close, on_ranks


def seeded_llama():
    torch.manual_seed(0)
    return llama()


def generate(model, rank):
    return model.generate(input_ids=tokens(2)[:, : 2 + rank], max_new_tokens=2 + 3 * rank, do_sample=False)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_3", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_ranks_generate_texts_of_different_lengths(strategy):
    def run(lite):
        model = lite.setup(get_peft_model(seeded_llama(), LoraConfig(task_type="CAUSAL_LM")).eval())
        together = generate(model, lite.global_rank)
        with lite.whole_weights(model):
            alone = generate(model, 0) if lite.is_global_zero else together
        return together, alone

    for rank, texts in enumerate(on_ranks(run, strategy=strategy)):
        assert_close(texts, (generate(seeded_llama().eval(), rank),) * 2)


def test_activation_checkpointing_works_with_a_cache():
    def run(lite):
        model = seeded_llama()
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        start, rest = tokens(2)[:, :3], tokens(2)[:, 3:]
        cache = transformers.DynamicCache()
        loss = model(start, labels=start, cache=cache).loss
        lite.backward(loss + model(rest, labels=rest, cache=cache).loss)
        optimizer.step()
        optimizer.zero_grad()
        lite.backward(model(rest, labels=rest).loss)
        optimizer.step()
        return lite.full_state_dict(model), cache.get_seq_length()

    strategy = FSDPStrategy(activation_checkpointing_policy={LlamaDecoderLayer})
    assert_close(on_ranks(run, strategy=strategy)[0], run(Plain()), 1e-5)


def test_activation_checkpointing_refuses_a_cache_that_is_overwritten():
    def run(lite):
        model = lite.setup(seeded_llama())
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        for _ in range(2):
            model(tokens(2), cache=cache)

    with pytest.raises(MisconfigurationException, match=r"overwrites its cache.*use_cache=False"):
        on_ranks(run, strategy=FSDPStrategy(activation_checkpointing_policy={LlamaDecoderLayer}))

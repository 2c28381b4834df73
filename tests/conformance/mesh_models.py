"""Small language models that were not written for any mesh, and their data."""

import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

slow = pytest.mark.skipif(not os.environ.get("LITE_TEST_MESHES"), reason="`make mesh-test` runs it")

#: Neither two ranks nor four divide it.
VOCABULARY = 67
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 50,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Imported here, once, and not in each forked rank.
_LLAMA = transformers.LlamaForCausalLM
_QWEN = transformers.Qwen3ForCausalLM
_BERT = transformers.BertForMaskedLM
_PHI = transformers.Phi3ForCausalLM


def slow_but(values, *quick):
    """Parameters of which only some run in every `make test`."""
    return [value if value in quick else pytest.param(value, marks=slow) for value in values]


def llama(**changes):
    return _LLAMA(transformers.LlamaConfig(**_SIZES | changes))


def qwen(**changes):
    """It has a norm for each head, whose weight is whole and meets split activations, and tied embeddings."""
    return _QWEN(transformers.Qwen3Config(**_SIZES | changes, head_dim=6, tie_word_embeddings=True))


def bert(**changes):
    without_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return _BERT(transformers.BertConfig(**_SIZES | without_dropout | changes, max_position_embeddings=16))


def phi():
    """Its projections are packed, so its plan gathers their outputs."""
    return _PHI(transformers.Phi3Config(**_SIZES))


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(VOCABULARY, 16)
        layer = nn.TransformerEncoderLayer(16, 4, 24, dropout, "gelu", batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, tokens):
        mask = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        if self.batch_first:
            return self.head(self.encoder(self.embedding(tokens), mask, is_causal=True))
        return self.head(self.encoder(self.embedding(tokens.T), mask, is_causal=True)).transpose(0, 1)


def tokens(count=19):
    """In windows of 8 the last has 3 samples, which no mesh shares out evenly."""
    return torch.randint(VOCABULARY, (count, 7), generator=torch.Generator().manual_seed(1))


def logits_of(model, batch):
    output = model(batch)
    return getattr(output, "logits", output)


def loss_of(model, batch):
    return F.cross_entropy(logits_of(model, batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

"""Small mixtures of experts, padded data for them, and one loop under Lite and in plain PyTorch."""

import functools

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.mesh_loops import prepare, sgd
from tests.conformance.mesh_models import VOCABULARY, tokens

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 50,
    "use_cache": False,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
# Imported here, once, and not in each forked rank.
_MIXTRAL = transformers.MixtralForCausalLM
_QWEN = transformers.Qwen2MoeForCausalLM
_GPT_OSS = transformers.GptOssForCausalLM


def mixtral(**changes):
    return _MIXTRAL(transformers.MixtralConfig(**_SIZES | {"num_local_experts": 4} | changes))


def qwen_moe():
    """It has a shared expert beside the routed ones."""
    sizes = {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return _QWEN(transformers.Qwen2MoeConfig(**_SIZES, **sizes))


def gpt_oss():
    """Its experts have biases, and their weights are transposed."""
    return _GPT_OSS(transformers.GptOssConfig(**_SIZES, num_local_experts=4, head_dim=4, sliding_window=4))


def samples():
    """Of 3 to 7 tokens. In windows of 8 the last has one sample, so every other rank gets a filler."""
    rows = []
    for index, row in enumerate(tokens(17)):
        mask = torch.arange(len(row)) < 3 + index * 3 % 5
        rows.append({"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)})
    return rows


def labelled(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def loss_of(model, batch):
    return model(**batch).loss


def train(lite, model, optimizer, round_size=8, loader=None, after_step=None):
    """One pass, in which all ranks together take `round_size` samples at a time. Returns the weights and the logs."""
    loader = loader or lite.setup_dataloaders(DataLoader(samples(), round_size // lite.data_parallel_size))
    logs = []
    for window in lite.accumulate(loader, samples=8, weight=labelled):
        loss = lite.forward_backward(window, functools.partial(loss_of, model))
        logs.append([loss.item(), lite.clip_gradients(model, optimizer, max_norm=2.0).item()])
        optimizer.step()
        optimizer.zero_grad()
        if after_step is not None:
            after_step()
    return dict(lite.full_state_dict(model)), torch.tensor(logs)


def trained(build, lite, round_size=8):
    return train(lite, *prepare(lite, build), round_size)


@functools.cache
def train_plainly(build, round_size=8, make_optimizer=sgd):
    """What `train` must give, from plain PyTorch in one process."""
    torch.manual_seed(0)
    model = build()
    optimizer = make_optimizer([weight for weight in model.parameters() if weight.requires_grad])
    logs = []
    for start in range(0, len(samples()), 8):
        batches = list(DataLoader(samples()[start : start + 8], round_size))
        losses = [loss_of(model, batch) * labelled(batch) / sum(map(labelled, batches)) for batch in batches]
        for loss in losses:
            loss.backward()
        logs.append([sum(losses).item(), nn.utils.clip_grad_norm_(model.parameters(), 2.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict()), torch.tensor(logs)

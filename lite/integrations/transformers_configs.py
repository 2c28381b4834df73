"""A model of transformers from its configuration alone, and a batch that it can train on."""

from typing import Any

import torch
from torch import Tensor, nn

from lite.errors import MisconfigurationException
from lite.integrations.transformers_loss import label_rule

_USE_A_FUNCTION = "Pass `file.py:function`, which returns the model and an example batch."


def model_from_config(name: str) -> nn.Module:
    """The architecture that the `config.json` of a hub name or a folder names. No weights are read."""
    try:
        import transformers
    except ImportError:
        raise MisconfigurationException(f"{name} needs `pip install transformers`. {_USE_A_FUNCTION}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a field of the wrong type raises one of huggingface_hub's classes
        raise MisconfigurationException(
            f"{name} is no folder or hub model with a `config.json` that transformers can read: {error}"
        ) from None
    if config.architectures:
        kind = getattr(transformers, config.architectures[0], None)
    else:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise MisconfigurationException(f"{name} names none of transformers' `architectures`. {_USE_A_FUNCTION}")
    model: nn.Module = kind(config).train()
    return model


def is_plain_transformer_block(block: nn.Module) -> bool:
    """True for a block of transformers that has no convolution, and does not count positions as Llama 4's does."""
    is_stock = type(block).__module__.startswith("transformers.")
    return is_stock and not any(
        isinstance(layer, nn.Conv1d) or getattr(layer, "attn_temperature_tuning", False) for layer in block.modules()
    )


def example_batch(model: Any, samples: int, tokens: int) -> dict[str, Tensor]:
    """Samples without padding, with labels if the model computes a loss from them."""
    name = type(model).__name__
    if model.main_input_name != "input_ids":
        raise MisconfigurationException(f"{name} takes `{model.main_input_name}`, not tokens. {_USE_A_FUNCTION}")
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", tokens)
    if tokens > longest and not getattr(config, "rope_parameters", None):
        raise MisconfigurationException(f"{name} has {longest} positions, so it cannot take `--tokens {tokens}`.")
    ids = torch.ones(samples, tokens, dtype=torch.int64)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if label_rule(model).knows_rows:
        batch["labels"] = torch.zeros_like(ids[:, 0] if "SequenceClassification" in name else ids)
    return batch

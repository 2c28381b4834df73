"""How the tensor axis splits the models of transformers, and the layers that PEFT has given LoRA adapters."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lite.integrations.classes import has_class

_BERT = {
    "attention.self.query": "colwise",
    "attention.self.key": "colwise",
    "attention.self.value": "colwise",
    "attention.output.dense": "rowwise",
    "intermediate.dense": "colwise",
    "output.dense": "rowwise",
}
_T5_ATTENTION = {"[qkv]": "colwise", "o": "rowwise", "n_heads": "divide"}
_T5_MLP = {"wi*": "colwise", "wo": "rowwise"}
#: The plans of families that bring none, by the class of the layer at which the patterns begin.
_PLANS = {
    # GPT-2's queries, keys and values are packed into one layer.
    "GPT2Attention": {"c_attn": "colwise_gather_output", "c_proj": "rowwise_split_input"},
    "GPT2MLP": {"c_fc": "colwise", "c_proj": "rowwise"},
    "BertLayer": _BERT,
    "RobertaLayer": _BERT,
    "ViTAttention": {"[qkv]_proj": "colwise", "o_proj": "rowwise"},
    "ViTMLP": {"fc1": "colwise", "fc2": "rowwise"},
    "T5Attention": _T5_ATTENTION,
    "T5DenseActDense": _T5_MLP,
    "T5DenseGatedActDense": _T5_MLP,
    "MT5Attention": _T5_ATTENTION,
    "MT5DenseActDense": _T5_MLP,
    "MT5DenseGatedActDense": _T5_MLP,
}
#: Beside a colwise layer, these hold whole weights that meet its features. Not every family's plan says so.
_ON_SPLIT_FEATURES = ("q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm", "act_fn")


def plans_in(model: nn.Module) -> Iterator[tuple[nn.Module, Mapping[str, Any]]]:
    """Each plan that there is for a part of the model, with the layer at which its patterns begin."""
    for owner in pretrained_models(model):
        yield owner, owner.tp_plan or {}
    for layer in filter(is_from_transformers, model.modules()):
        if type(layer).__name__ in _PLANS:
            yield layer, _PLANS[type(layer).__name__]


def expert_patterns(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The patterns of the layers to which the model's own plans send tokens, each with the layer at which it begins."""
    for owner in pretrained_models(model):
        plan = getattr(owner, "ep_plan", None) or {}
        yield from ((owner, pattern) for pattern, style in plan.items() if style == "ep_dispatch_experts")


def pretrained_models(layer: nn.Module) -> Iterator[Any]:
    """The outermost ones, which may sit inside PEFT's wrapper or the script's own."""
    if hasattr(type(layer), "tp_plan"):
        yield layer
        return
    for child in layer.children():
        yield from pretrained_models(child)


def vocabulary_styles(model: Any) -> dict[nn.Module, str]:
    """Splitting the output layer costs a gather of all logits, which pays only for a large vocabulary."""
    embedding = model.get_input_embeddings()
    output = model.get_output_embeddings()
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    # BERT also keeps its output layer's bias in another place.
    is_plain_output = isinstance(output, nn.Linear) and sum(weight is output.bias for weight in weights) < 2
    is_plain = isinstance(embedding, nn.Embedding) and (output is None or is_plain_output)
    splits = is_plain and embedding.weight.numel() >= max(weight.numel() for weight in weights)
    styles = {embedding: "rowwise_split_input", output: "colwise_gather_output"}
    for layer in model.modules():  # T5's encoder and decoder each have a layer of their own for this weight
        if is_plain and isinstance(layer, nn.Embedding) and layer.weight is embedding.weight:
            styles[layer] = styles[embedding]
    return {layer: style if splits else "replicate" for layer, style in styles.items() if layer is not None}


def layers_on_split_features(parent: nn.Module) -> list[nn.Module]:
    """For the attention or MLP around a colwise layer."""
    children = dict(parent.named_children()) if is_from_transformers(parent) else {}
    return [children[name] for name in _ON_SPLIT_FEATURES if name in children]


def key_value_layers(attention: nn.Module) -> list[nn.Module]:
    """The two projections of a grouped-query attention that have fewer heads. Empty for any other layer."""
    children = dict(attention.named_children())
    is_grouped = is_from_transformers(attention) and vars(attention).keys() >= {"head_dim", "num_key_value_groups"}
    return [children["k_proj"], children["v_proj"]] if is_grouped and children.keys() >= {"k_proj", "v_proj"} else []


def keep_one_key_value_head(attention: Any, copies: int) -> None:
    """Describe a rank's part of an attention in which `copies` ranks share the queries of each key-value head."""
    attention.num_key_value_groups //= copies
    if "num_key_value_heads" in vars(attention):
        attention.num_key_value_heads = 1


def passes_position_bias(layer: nn.Module) -> bool:
    """Whether it is T5's attention, which takes a bias for each head as `position_bias` and returns it second."""
    return type(layer).__name__ in ("T5Attention", "MT5Attention") and is_from_transformers(layer)


def asks_for_attention_weights(layer: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call of an attention layer is to show them. Eager attention returns them also when nobody looks."""
    return bool(kwargs.get("output_attentions", getattr(getattr(layer, "config", None), "output_attentions", False)))


def is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is stored transposed."""
    return type(layer).__name__ == "Conv1D" and is_from_transformers(layer)


def layers_to_split(layer: nn.Module, is_colwise: bool) -> list[nn.Module]:
    """The layer itself, or for PEFT's wrapper its base layer and the adapters' halves that touch split features."""
    base = getattr(layer, "base_layer", None)
    if not isinstance(base, nn.Module):
        return [layer]
    return [base, *getattr(layer, "lora_B" if is_colwise else "lora_A", {}).values()]


def without_flash_attention(copy: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Switch a trial's copy to torch's attention, which takes float32. Return the call's keywords for that."""
    configs = [getattr(layer, "config", None) for layer in filter(is_from_transformers, copy.modules())]
    settings = [vars(config) for config in configs if hasattr(config, "__dict__")]
    flashing = [setting for setting in settings if "flash" in str(setting.get("_attn_implementation_internal"))]
    for setting in flashing:
        setting["_attn_implementation_internal"] = "sdpa"
    # The mask has another form for flash attention.
    return kwargs | {"attention_mask": None} if flashing and "attention_mask" in kwargs else kwargs


def is_from_transformers(layer: nn.Module) -> bool:
    return has_class(layer, "transformers.")

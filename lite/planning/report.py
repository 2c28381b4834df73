"""A search's result, as a table or as plain data."""

import math
from collections import defaultdict
from typing import Any

from .search import USABLE, Choice, Search, mesh_name, spelled

_GIB = 1 << 30
_COLUMNS = ("peak", "weights", "gradients", "optimizer", "activations", "within", "between")
_LEFT_OUT = (
    "Left out: the allocator's overhead, CUDA's context, the buffers of NCCL and of kernels, uneven routing to "
    f"experts, and the first step's checks. So a mesh counts as fitting only within {USABLE:.0%} of the memory."
)
_REMARKS = {
    "pipeline": "A pipeline trains through `lite.accumulate` and `lite.forward_backward`.",
    "tensor": "The first step checks that `tensor` leaves the model's results as they are. A plan cannot.",
    "context": "The first step checks that the blocks mix tokens only in attention. A plan cannot.",
}


def as_data(search: Search) -> dict[str, Any]:
    """For `--json`. Sizes are in bytes."""
    return {
        "recommended": search.best and _entry(search, search.best),
        "advice": _advice(search),
        "meshes": [_entry(search, choice) for choice in search.choices],
        "refused": search.refused,
        "left_out": _LEFT_OUT,
    }


def as_text(search: Search) -> str:
    setting = search.setting
    model = setting.example.model
    parameters = sum(weight.numel() for weight in model.parameters())
    samples = setting.micro_batches * setting.example.batch_shape[0]
    heading = (
        f"{type(model).__name__}, {parameters:,} parameters | {setting.devices} x {search.memory / _GIB:.4g} GiB, "
        f"{setting.devices_per_machine} per machine | {setting.precision} | {setting.optimizer} | "
        f"{samples} samples per step\n"
        "GiB per rank: held at the peak, and sent in a step within and between machines. The cheapest comes first."
    )
    by_reason = defaultdict(list)
    for name, reason in search.refused.items():
        by_reason[reason].append(name)
    refusals = [f"Cannot run on {' or '.join(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n\n".join([heading, _table(search), *refusals, _LEFT_OUT, _advice(search)])


def _entry(search: Search, choice: Choice) -> dict[str, Any]:
    return {
        "strategy": mesh_name(choice.sizes),
        "activation_checkpointing": choice.checkpointing,
        "keep_logits": choice.keep_logits,
        **{name: getattr(choice.needs, name) for name in _COLUMNS},
        "cost": search.cost(choice),
        "fits": search.fits(choice),
    }


def _table(search: Search) -> str:
    rows = [["mesh", "checkpointing", "keep_logits", *_COLUMNS, "cost", "fits"]]
    rows += [list(map(_cell, _entry(search, choice).values())) for choice in search.choices]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _cell(value: str | bool | int | float) -> str:
    if isinstance(value, str):
        return value.removeprefix("mesh:")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value / _GIB if isinstance(value, int) else value:.2f}"


def _advice(search: Search) -> str:
    best = search.best
    if best is None:
        return _what_would_have_to_change(search)
    lines = [f'strategy="{mesh_name(best.sizes)}"']
    if best.checkpointing:
        modules = {type(block).__name__: type(block).__module__ for block in search.setting.example.blocks}
        policy = f"activation_checkpointing_policy={{{', '.join(modules)}}}"
        lines = [f"from {module} import {name}" for name, module in modules.items()]
        lines += [
            "from lite.strategies import MeshStrategy",
            f"strategy=MeshStrategy({spelled(best.sizes, ', ')}, {policy})",
        ]
    if not best.keep_logits:
        lines.append("model, optimizer = lite.setup(model, optimizer, keep_logits=False)")
    lines += [f"# {remark}" for name, remark in _REMARKS.items() if best.sizes.get(name, 1) > 1]
    return "\n  ".join([f"The cheapest that fits needs {best.needs.peak / _GIB:.2f} GiB per rank:", *lines])


def _what_would_have_to_change(search: Search) -> str:
    smallest = min(search.choices, key=lambda choice: choice.needs.peak)
    needs = smallest.needs
    usable = USABLE * search.memory
    changes = [f"devices with {math.ceil(needs.peak / USABLE / _GIB * 10) / 10} GiB"]
    if needs.activations < usable:
        changes.append(
            f"at least {math.ceil(search.setting.devices * needs.state / (usable - needs.activations))} devices"
        )
    if needs.state < usable:
        changes.append(f"micro-batches of less than {(usable - needs.state) / needs.activations:.0%} of these tokens")
    if needs.state > needs.activations:
        changes.append("fewer trained weights, as with LoRA")
    return (
        f"Nothing fits. The smallest, {mesh_name(smallest.sizes)}, needs {needs.peak / _GIB:.2f} GiB per rank. "
        f"It would take {'; or '.join(changes)}."
    )

"""Walking autograd's graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def graph_nodes(loss: Tensor, shortcut: str | None = None) -> Iterator[Any]:
    """Every node of the autograd graph behind `loss`. One whose `metadata` has the key `shortcut` leads there only."""
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if shortcut is not None and shortcut in node.metadata:
                pending.append(node.metadata[shortcut])
            else:
                pending += [parent for parent, _ in node.next_functions]
            yield node

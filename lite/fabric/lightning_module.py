"""What `setup` does for a `LightningModule`, as Fabric's does."""

from typing import Any

import torch
from torch import nn

from lite.handles import uncompiled
from lite.integrations import lightning
from lite.wrappers import LiteModule


def link_module(module: nn.Module, lite: object, callbacks: list[Any], device: torch.device | None) -> None:
    """Give it `self.fabric`, `self.log` and `self.logger`, and let `call` reach its hooks. Other models stay as is."""
    if lightning.is_lightnings(module, "LightningModule"):
        lightning.link_module(module, lite, device)
        if not any(callback is module for callback in callbacks):
            callbacks.append(module)


def link_optimizers(model: LiteModule, optimizers: list[Any]) -> None:
    """Give it `self.optimizers()`."""
    module = uncompiled(model.module)
    if lightning.is_lightnings(module, "LightningModule"):
        lightning.set_optimizers(module, list(optimizers))

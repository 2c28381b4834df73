"""From the tensors in safetensors files to a model's state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lite.checkpoint.storage import Kind, Location
from lite.errors import MisconfigurationException
from lite.integrations.transformers_hub import CONFIG, WEIGHTS, converted_weights, needs_conversion
from lite.train.weight_files import WeightFiles


def state_for(
    model: nn.Module, outlines: Mapping[str, Tensor], saved: dict[str, Any], where: Location, files: WeightFiles
) -> dict[str, Any]:
    """The saved tensors under the model's names, tied ones under each.

    Args:
        model: The one that will load them.
        outlines: Its weights, as `outlines_of` gives them.
        saved: What `where` holds.
        where: A safetensors file or a hub folder.
        files: Where the weights wait that transformers converts.
    """
    folder = _hub_folder(where)
    if folder is not None and needs_conversion(model, outlines, saved):
        if not folder.local:
            raise MisconfigurationException(
                f"transformers must convert the weights in {folder.shown}, and needs a local folder. Copy it to one."
            )
        floats = [value.dtype for value in saved.values() if value.dtype.is_floating_point]
        widest = max(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
        with files.building(empty=False):
            return converted_weights(model, folder.path, widest)
    by_outline = {id(outlines[name]): value for name, value in saved.items() if name in outlines}
    return {name: by_outline[id(outline)] for name, outline in outlines.items() if id(outline) in by_outline} | saved


def _hub_folder(where: Location) -> Location | None:
    """None for a file that is not a hub folder's model. In the hub's cache, that file is a link to another folder."""
    if where.kind() is Kind.FOLDER:
        return where
    if not f"/{where.shown}".endswith(f"/{WEIGHTS}"):
        return None
    folder = Location(where.shown.removesuffix(WEIGHTS) or ".")
    return folder if CONFIG in folder.names() else None

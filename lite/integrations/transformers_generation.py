"""What engines need to know about transformers' `generate`."""

from contextlib import AbstractContextManager

from torch import nn

from lite.adapters.patches import temporarily
from lite.integrations.classes import has_class

#: FSDP leaves this on the modules that it manages, and transformers looks for it.
_SHARDED_MARK = "_is_fsdp_managed_module"


def generating_in_step(model: nn.Module) -> AbstractContextManager[None]:
    """Have each `generate` in the model run its forward until all ranks have finished, as it does under FSDP."""
    generators = [layer for layer in model.modules() if has_class(layer, "transformers.generation.")]
    return temporarily((vars(layer), _SHARDED_MARK, True) for layer in generators)

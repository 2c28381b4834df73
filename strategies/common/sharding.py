"""What fairscale and FSDP both need to refuse what sharding cannot do."""

from torch import nn
from torch.optim import Optimizer

from lite.errors import MisconfigurationException


def refusal(strategy: str, what: str) -> MisconfigurationException:
    return MisconfigurationException(f"{strategy!r} cannot {what}. Use `strategy='ddp'`, which can.")


def refuse_sparse(module: nn.Module, strategy: str) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse and layer.weight.requires_grad:
            raise MisconfigurationException(
                f"{strategy!r} cannot reduce the sparse gradients of {name or 'the model'} (`sparse=True`). Use "
                "`sparse=False`, or `strategy='ddp'`; on GPUs that needs `process_group_backend='gloo'`."
            )


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")

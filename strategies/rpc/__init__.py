"""A model whose parts live on other ranks, on torch's RPC and distributed autograd."""

from .strategy import RPCStrategy

__all__ = ["RPCStrategy"]

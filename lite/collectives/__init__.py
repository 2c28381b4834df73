"""Talking between ranks, and the differentiable primitives that parallel layers are built from."""

from lite.collectives.autograd import AllGatherGrad

__all__ = ["AllGatherGrad"]

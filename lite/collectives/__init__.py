"""Talking between ranks, and the differentiable primitives that parallel layers are built from."""

from lite.collectives.autograd import AllGatherGrad
from lite.collectives.primitives import all_sum, all_to_all, gather, halo_exchange, reduce_scatter, replicate, split

__all__ = ["AllGatherGrad", "all_sum", "all_to_all", "gather", "halo_exchange", "reduce_scatter", "replicate", "split"]

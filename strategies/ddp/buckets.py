"""Gradients that lie in DDP's buckets, and still behave as plain PyTorch's do."""

import torch
from torch import Tensor, UntypedStorage

from lite.adapters.tensors import is_view, never_compiled

from . import adapter


class BucketViews:
    """With `gradient_as_bucket_view`, DDP makes each `.grad` a view of a bucket, which the next backward overwrites.

    So after each all-reduce the gradients take the buckets' memory along, without a copy, and the next all-reduce gets
    new memory. A gradient that the script keeps is never overwritten, and one that it drops is freed.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        #: What each `.grad` was before DDP replaced it. Empty outside an all-reduce.
        self._earlier: list[Tensor | None] = []
        #: The buckets that have no memory now, with their sizes in bytes.
        self._freed: dict[UntypedStorage, int] = {}

    @never_compiled
    def before_all_reduce(self) -> None:
        self._earlier = [parameter.grad for parameter in self._parameters]
        while self._freed:
            bucket, size = self._freed.popitem()
            bucket.resize_(size)

    @never_compiled
    def after_all_reduce(self) -> None:
        taken: dict[UntypedStorage, Tensor] = {}
        for parameter, earlier in zip(self._parameters, self._earlier, strict=False):
            view = parameter.grad
            if view is None or view is earlier or not is_view(view):
                continue
            bucket = view.untyped_storage()
            if bucket not in taken:
                self._freed[bucket] = bucket.nbytes()
                taken[bucket] = view.new_empty(0)
                adapter.swap_memory(taken[bucket].untyped_storage(), bucket)
            gradient = taken[bucket].as_strided(view.shape, view.stride(), view.storage_offset())
            if earlier is None or earlier.is_sparse or torch.is_grad_enabled():
                parameter.grad = gradient
            else:  # without `create_graph`, autograd adds to the tensor that is there
                parameter.grad = earlier.copy_(gradient)
        self._earlier = []

    def after_rebuild(self, gradients: list[Tensor | None]) -> None:
        """DDP has made new buckets, and put views of them in the place of these gradients."""
        self._freed.clear()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

"""The cross-entropy of an output layer's logits, computed a few tokens at a time.

`F.linear_cross_entropy` is the same kind of loop, and as fast. But torch 2.9 lacks it, and it has no place for
soft-capping or for a vocabulary that is split over ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lite.collectives.channel import Channel
from lite.collectives.order import Topic

#: The label of a token that does not count.
IGNORED = -100
#: The tokens are cut into so many chunks, as far as the bounds on a chunk's length allow. Each chunk reads the whole
#: weight, so short ones are slow.
_CHUNKS = 8
_SHORTEST_CHUNK = 128
_LONGEST_CHUNK = 1024
_CALL = "the loss over a vocabulary that is split along the tensor axis"
SPLIT_VOCABULARY = Topic(_CALL, "its sums", "Give `labels` to the model on all ranks along that axis, or on none.")

#: An elementwise operation on logits. It also gets the range of the vocabulary that their columns stand for.
Transform = Callable[[Tensor, slice], Tensor]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class ChunkedLoss:
    """An output layer followed by a cross-entropy. A call gives the sum over the tokens that have a label."""

    #: This rank's rows of the layer's weights.
    weight: Tensor
    bias: Tensor | None
    #: The size of the whole vocabulary, and the ranks over which it is split in equal chunks.
    vocabulary: int
    channel: Channel
    #: The dtype of the layer's product. All that follows it is in float32 at least.
    dtype: torch.dtype
    transforms: Sequence[Transform]
    #: How many tokens have a label. The host knows that, so it need not wait for the device. A call may get fewer.
    count: int

    def __call__(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """`hidden` has the shape of `labels`, and then the features."""
        labels = labels.flatten()
        tokens = (labels == IGNORED).byte().argsort(stable=True)[: self.count]  # those with a label come first
        hidden = hidden.flatten(0, -2).index_select(0, tokens)
        # Without the loss scale, which only the backward knows, fp16 gradients would underflow.
        is_eager = torch.is_grad_enabled() and self.dtype != torch.float16
        arguments = hidden, self.weight, self.bias, labels[tokens], self, is_eager
        total: Tensor = _SummedLoss.apply(*arguments)  # type: ignore[no-untyped-call]
        return total


class _SummedLoss(torch.autograd.Function):
    """Makes the gradients in the forward, while a chunk's logits are at hand. That saves computing them twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        loss: ChunkedLoss,
        is_eager: bool,
    ) -> Tensor:
        context.save_for_backward(hidden, weight, bias, labels)
        context.loss = loss
        wanted = [is_eager and needed for needed in context.needs_input_grad[:3]]
        total, gradients = _run_chunks(loss, hidden, weight, bias, labels, wanted, scale=1.0)
        context.gradients = gradients if is_eager else None
        return total

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        if gradients is None:  # in fp16, or in a second backward
            hidden, weight, bias, labels = context.saved_tensors
            _, gradients = _run_chunks(context.loss, hidden, weight, bias, labels, context.needs_input_grad[:3], scale)
        else:
            gradients = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return *gradients, None, None, None


def _run_chunks(
    loss: ChunkedLoss,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    wanted: Sequence[bool],
    scale: Tensor | float,
) -> tuple[Tensor, Gradients]:
    """The summed loss, and `scale` times those of its gradients that are `wanted`: for hidden, weight and bias."""
    wide = torch.promote_types(loss.dtype, torch.float32)
    total = hidden.new_zeros((), dtype=wide)
    for_hidden = torch.empty_like(hidden) if wanted[0] else None
    for_weight = torch.zeros_like(weight) if wanted[1] else None
    for_bias = torch.zeros_like(bias) if bias is not None and wanted[2] else None
    hidden = hidden.to(loss.dtype)
    weight = weight.to(loss.dtype)
    bias = None if bias is None else bias.to(loss.dtype)
    length = min(max(-(-len(labels) // _CHUNKS), _SHORTEST_CHUNK), _LONGEST_CHUNK)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(labels), length):
            chunk = slice(start, start + length)
            summed, for_logits = _chunk_loss(
                loss, F.linear(hidden[chunk], weight, bias).to(wide), labels[chunk], scale if any(wanted) else None
            )
            total += summed
            if for_logits is None:
                continue
            for_logits = for_logits.to(loss.dtype)
            if for_hidden is not None:
                for_hidden[chunk] = for_logits @ weight
            if for_weight is not None and for_weight.dtype == loss.dtype:
                for_weight.addmm_(for_logits.T, hidden[chunk])
            elif for_weight is not None:  # under autocast
                for_weight += for_logits.T @ hidden[chunk]
            if for_bias is not None:
                for_bias += for_logits.sum(0)
            del for_logits  # before the next chunk's are made
    if for_hidden is not None and loss.channel.size > 1:
        loss.channel.wait(_CALL, dist.all_reduce(for_hidden, group=loss.channel.group, async_op=True))
    return total, (for_hidden, for_weight, for_bias)


def _chunk_loss(
    loss: ChunkedLoss, products: Tensor, labels: Tensor, scale: Tensor | float | None
) -> tuple[Tensor, Tensor | None]:
    """One chunk's summed loss and, with a `scale`, its gradient for `products`. It overwrites them."""
    first_word = loss.channel.rank * -(-loss.vocabulary // loss.channel.size)
    width = products.shape[1]
    logits = transformed = products
    if loss.transforms:
        with torch.set_grad_enabled(scale is not None):
            transformed = products.requires_grad_(scale is not None)
            for transform in loss.transforms:
                transformed = transform(transformed, slice(first_word, first_word + width))
        logits = transformed.detach().clone()  # the backward of `tanh` needs its result

    columns = (labels - first_word).unsqueeze(1)
    is_own = (columns >= 0) & (columns < width)
    columns = columns.clamp(0, width - 1)
    chosen = logits.gather(1, columns).where(is_own, 0)
    largest = logits.amax(1, keepdim=True)
    exponentials = logits.sub_(largest).exp_()
    log_sum = exponentials.sum(1, keepdim=True).log() + largest
    if loss.channel.size > 1:
        own = torch.stack([log_sum, chosen])
        of_ranks = own.new_empty(loss.channel.size, *own.shape)
        loss.channel.wait(_CALL, dist.all_gather(list(of_ranks), own, group=loss.channel.group, async_op=True))
        log_sum = of_ranks[:, 0].logsumexp(0)
        chosen = of_ranks[:, 1].sum(0)
    counts = (labels != IGNORED).unsqueeze(1)
    summed = (log_sum - chosen).where(counts, 0).sum()
    if scale is None:
        return summed, None

    # The probabilities, less 1 at the label.
    gradient = exponentials.mul_((largest - log_sum).exp() * scale * counts)
    gradient.scatter_add_(1, columns, is_own.to(gradient.dtype) * -scale)
    if loss.transforms:
        (gradient,) = torch.autograd.grad(transformed, products, gradient)
    return summed, gradient

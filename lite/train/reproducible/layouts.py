"""Telling from a draw's shape where its samples lie.

A dimension may have the batch's size by chance. So each draw is compared with the one that had its turn in the
earlier batches, and a batch of another size rules the wrong layouts out.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from enum import Enum, auto

from torch import Tensor

#: Up to this many rows per sample may as well be whole batches one after another, such as two augmented views.
_FEW_ROWS = 4


class Layout(Enum):
    FIRST = auto()  # (samples, ...)
    SECOND = auto()  # (positions, samples, ...)
    FOLDED = auto()  # (samples * rows, ...), with each sample's rows together
    COMMON = auto()  # not per sample

    def samples_first(self, tensor: Tensor, samples: int) -> Tensor:
        """A view whose first dimension counts the samples."""
        if self is Layout.SECOND:
            return tensor.transpose(0, 1)
        return tensor.unflatten(0, (samples, -1)) if self is Layout.FOLDED else tensor


class Layouts:
    """Chooses the layout of each of a job's draws."""

    def __init__(self) -> None:
        #: Whether a model has layers that put the positions before the samples.
        self.sequence_first = False
        #: Whether torch's multi-head attention is running, which has layouts of its own.
        self.in_attention = False
        #: How many draws of each kind the current batch has had.
        self._turns: Counter[Hashable] = Counter()
        #: For each kind and turn, the layouts that have fitted so far, and the last shape.
        self._fitted: dict[Hashable, tuple[list[Layout], Sequence[int]]] = {}

    def begin_batch(self) -> None:
        self._turns.clear()

    def choose(self, kind: Hashable, shape: Sequence[int], samples: int, of_activations: bool) -> tuple[Layout, str]:
        """The likeliest layout, and what is in doubt about it, if anything.

        Args:
            kind: What the draw has in common with those that it may be compared with, such as its operator.
            shape: The shape of its result.
            samples: The size of this rank's batch.
            of_activations: Whether it takes its shape from a tensor that is no weight, as dropout does.
        """
        kind = (kind, len(shape), of_activations, self.in_attention)
        self._turns[kind] += 1
        key = (kind, self._turns[kind])
        fitting = self._fitting(shape, samples, of_activations)
        earlier, earlier_shape = self._fitted.get(key, (fitting, None))
        remaining = [layout for layout in fitting if layout in earlier]
        if shape == earlier_shape or remaining != [Layout.COMMON]:
            fitting = remaining  # otherwise another draw has taken this turn, and the earlier ones say nothing
        if earlier_shape is None or samples > 1:
            self._fitted[key] = (fitting, shape)
        return fitting[0], self._doubt(fitting, shape, samples, of_activations, is_new=earlier_shape is None)

    def _fitting(self, shape: Sequence[int], samples: int, of_activations: bool) -> list[Layout]:
        fitting = [Layout.FIRST] if shape and shape[0] == samples else []
        if self.in_attention:  # its heads are a dimension of their own, or folded into the samples
            folded = len(shape) == 3 and shape[0] % samples == 0
            return [Layout.FOLDED, Layout.COMMON] if folded else [*fitting, Layout.COMMON]
        if len(shape) > 1 and shape[1] == samples:
            fitting.insert(0 if self.sequence_first and len(shape) == 3 else len(fitting), Layout.SECOND)
        if of_activations and shape and shape[0] > samples and shape[0] % samples == 0:
            fitting.append(Layout.FOLDED)
        return [*fitting, Layout.COMMON]

    def _doubt(
        self, fitting: list[Layout], shape: Sequence[int], samples: int, of_activations: bool, is_new: bool
    ) -> str:
        chosen = fitting[0]
        single = all(length == 1 for length in shape)
        if chosen is Layout.COMMON and of_activations and not single:
            return f"has no dimension for the batch's {samples} samples, so it is the same on all ranks"
        if chosen is Layout.FOLDED and not self.in_attention and shape[0] <= _FEW_ROWS * samples:
            return (
                "is taken to hold each sample's rows together. If it holds whole batches in turn, pass them one by one"
            )
        if chosen is Layout.SECOND and Layout.FIRST in fitting and not single:
            return "fits the batch in two dimensions, and the second is taken. Another batch size settles it"
        if chosen is not Layout.COMMON and single and is_new and not of_activations:
            return "is taken as per sample, which a batch of one cannot show. Give a draw for all samples the shape ()"
        return ""

"""The filter basis of a DISCO layer, applied to the circles of latitude that one rank holds.

A filter looks the same from every longitude. So what one input ring gives one output ring is a circular convolution,
which is a product of their spectra, and each output ring hears from only a few input rings.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Taps(NamedTuple):
    """The basis' nonzero values, as seen from longitude 0."""

    function: Tensor
    row_in: Tensor
    row_out: Tensor
    longitude: Tensor
    value: Tensor


class Rings:
    """The taps that read the input rows `own`. They reach `rows` output rows, from `start`."""

    def __init__(self, taps: Taps, own: range, functions: int, width: int, like: Tensor) -> None:
        mine = (taps.row_in >= own.start) & (taps.row_in < own.stop)
        function, row_in, row_out, longitude, value = (column[mine] for column in taps)
        self.width = width
        self.start = int(row_out.min()) if len(value) else 0
        self.rows = int(row_out.max()) + 1 - self.start if len(value) else 1
        row_in, row_out = row_in - own.start, row_out - self.start
        first = row_in.new_zeros(self.rows).scatter_reduce(0, row_out, row_in, "amin", include_self=False)
        offset = row_in - first[row_out]
        #: For each offset within the band: the input row of every output row, and the filters between the two.
        self._bands: list[tuple[Tensor, Tensor]] = []
        for step in range(int(offset.max()) + 1 if len(value) else 1):
            chosen = offset == step
            filters = value.new_zeros(functions, self.rows, width)
            filters.index_put_((function[chosen], row_out[chosen], longitude[chosen]), value[chosen], accumulate=True)
            spectra = torch.fft.rfft(filters).to(like.device, like.dtype.to_complex())
            self._bands.append(((first + step).clamp(max=len(own) - 1).to(like.device), spectra))

    def analyse(self, fields: Tensor, width_out: int) -> Tensor:
        """From (fields, own rows, width) to (fields, functions, rows, width_out)."""
        spectrum = torch.fft.rfft(_not_empty(fields)).unsqueeze(1)
        total = sum(spectrum.index_select(2, rows) * spectra.conj() for rows, spectra in self._bands)
        result: Tensor = torch.fft.irfft(total, self.width)
        return result[: len(fields), ..., :: self.width // width_out]

    def synthesise(self, fields: Tensor) -> Tensor:
        """From (fields, functions, own rows, width_in) to (fields, rows, width)."""
        gaps, total = self.width // fields.size(-1) - 1, fields.new_zeros(())
        for function, part in enumerate(_not_empty(fields).unbind(1)):  # the backward of an FFT doubles its size
            spectrum = torch.fft.rfft(F.pad(part.unsqueeze(-1), (0, gaps)).flatten(-2))
            for rows, spectra in self._bands:
                total = total + spectrum.index_select(1, rows) * spectra[function]
        result: Tensor = torch.fft.irfft(total, self.width)
        return result[: len(fields)]


def _not_empty(fields: Tensor) -> Tensor:
    """There may be fewer fields than ranks. FFT libraries refuse an empty batch, yet the backward has to come by."""
    return fields if len(fields) else torch.cat([fields, fields.new_zeros(1, *fields.shape[1:])])

"""A spatial grid: each sample is cut into tiles, one per rank, for inputs too large for one device."""

from .conv import TiledConv2d
from .disco import TiledDiscoConv, TiledDiscoConvTranspose
from .mesh import Grid
from .strategy import GridStrategy

__all__ = ["Grid", "GridStrategy", "TiledConv2d", "TiledDiscoConv", "TiledDiscoConvTranspose"]

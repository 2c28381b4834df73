"""`reproducible=True`: random draws and batch statistics that do not depend on the process count."""

from lite.train.reproducible.controller import Reproducibility

__all__ = ["Reproducibility"]

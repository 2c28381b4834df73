"""Loggers that write from rank 0, and continue their log when a run resumes."""

from lite.loggers.base import Logger
from lite.loggers.csv_logger import CSVLogger
from lite.loggers.tensorboard_logger import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]

"""Runs of checkpoints, and the callback that resumes `fit` from them."""

from kerchive.training.batches import Batches
from kerchive.training.checkpoint import Checkpoint
from kerchive.training.keep import Keep
from kerchive.training.resuming import Resumed
from kerchive.training.run import Run

__all__ = ["Batches", "Checkpoint", "Keep", "Resumed", "Run"]

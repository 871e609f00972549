"""The callback for Ray Train and Ray Tune."""

from kerchive.integrations.ray import Checkpoint

__all__ = ["Checkpoint"]

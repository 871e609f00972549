"""Which worker this is, and how the workers agree on an outcome."""

from kerchive.distributed.group import (
    ALONE,
    TIMEOUT_SECONDS,
    ClusterChoice,
    WorkerGroup,
    require_one_writer,
    worker_group,
)
from kerchive.distributed.transports import Cluster

__all__ = [
    "ALONE",
    "TIMEOUT_SECONDS",
    "Cluster",
    "ClusterChoice",
    "WorkerGroup",
    "require_one_writer",
    "worker_group",
]

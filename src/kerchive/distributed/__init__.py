"""Which worker this is, and how the workers agree on an outcome."""

from kerchive.distributed.group import (
    ALONE,
    TIMEOUT_SECONDS,
    Apart,
    ClusterChoice,
    WorkerGroup,
    apart,
    require_one_writer,
    worker_group,
)
from kerchive.distributed.transports import Cluster

__all__ = [
    "ALONE",
    "TIMEOUT_SECONDS",
    "Apart",
    "Cluster",
    "ClusterChoice",
    "WorkerGroup",
    "apart",
    "require_one_writer",
    "worker_group",
]

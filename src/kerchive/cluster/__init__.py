"""Which worker this is, and how the workers agree on an outcome."""

from kerchive.cluster.links import Cluster
from kerchive.cluster.team import ALONE, TIMEOUT_SECONDS, ClusterChoice, Team, team_for

__all__ = ["ALONE", "TIMEOUT_SECONDS", "Cluster", "ClusterChoice", "Team", "team_for"]

"""Safe action sets, the predictive filter and backups."""

from safeclone.safety.backup import learn_backup
from safeclone.safety.fallback import FilteredController, build_filter
from safeclone.safety.predictive import PredictiveFilter, Status
from safeclone.safety.sets import SafeSets, UserProjection

__all__ = [
    "FilteredController",
    "PredictiveFilter",
    "SafeSets",
    "Status",
    "UserProjection",
    "build_filter",
    "learn_backup",
]

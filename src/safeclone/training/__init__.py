"""DAgger, safety states and the loop that joins them."""

from safeclone.training.settings import METHODS, Settings
from safeclone.training.state import TrainState
from safeclone.training.trainer import Trainer

__all__ = ["METHODS", "Settings", "TrainState", "Trainer"]

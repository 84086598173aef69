"""The interface between training and whatever it imitates."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from safeclone.rollout import Controller
from safeclone.system import System


class Labels(NamedTuple):
    """An expert's answer for a batch of states."""

    actions: Float[np.ndarray, "episodes m"]
    """Within the action limits; after a failure, the expert's best effort or NaN."""
    ok: Bool[np.ndarray, " episodes"]
    """False where the solve failed. Such an action is never trained on."""


Labeller = Callable[[Float[np.ndarray, "episodes n"]], Labels]


class Expert(ABC):
    """A controller that may have memory, such as a warm start, and may fail."""

    @abstractmethod
    def start(self, system: System, episodes: int) -> Labeller:
        """Begin `episodes` fresh episodes. Call the result once a step with all their states."""

    def controller(self, system: System, episodes: int) -> Controller:
        """The expert at the wheel, for one `rollout`."""
        label = self.start(system, episodes)
        return lambda states: label(states).actions

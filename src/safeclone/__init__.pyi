from . import fastmath as fastmath
from .errors import InputError as InputError
from .rollout import Disturbance as Disturbance
from .signals import Signal as Signal
from .system import System as System
from .task import Bank as Bank
from .task import Task as Task

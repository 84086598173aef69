from .config import Config as Config
from .progress import Progress as Progress
from .publishing import publish as publish
from .run import Run as Run
from .run import Source as Source
from .sweeping import sweep as sweep
from .training import Result as Result
from .training import train as train

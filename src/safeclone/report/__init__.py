"""Self-contained HTML pages: the safety report, and comparisons of runs."""

import lazy_loader

# Names load on first use, so that opening a run does not import Matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Train small neural control policies that stay safe with no filter at run time."""

import lazy_loader

# Names load on first use (see __init__.pyi), so that `--help` and inference never import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

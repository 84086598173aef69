"""Run folders, checkpoints and sweeps."""

import lazy_loader

# Writing a file atomically should not cost the import of JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

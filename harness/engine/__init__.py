"""Loads a model and computes sequences. The names in `__init__.pyi` load on first use, so settings need no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

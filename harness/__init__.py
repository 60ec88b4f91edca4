"""The engine, the run store and everything that joins agents, tasks and probes.

Each command of `rollprobe` is one of the functions that `__init__.pyi` lists. They are imported on first use, so that
reading a run does not pay for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

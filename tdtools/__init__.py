"""Decode, diff and lint Apple Neural Engine programs.

The public names are listed in __init__.pyi, and docs/library.md describes them. Each is imported on
first use, so that a command loads only what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

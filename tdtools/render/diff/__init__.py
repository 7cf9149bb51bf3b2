"""The views of `tdtools diff`. Its page is in html/, and shares words.py with the text."""

import lazy_loader  # type: ignore[import-untyped]

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"text": ["diff_text"]})

"""The one place that imports coremltools, which is optional and takes seconds to load."""

import logging
import warnings
from functools import cache
from typing import Any, TypeAlias

from tdtools.errors import UsageError

# A message of Core ML's protobuf format. coremltools has no types for them.
Message: TypeAlias = Any


@cache
def proto() -> Any:
    """`coremltools.proto`."""
    # It warns of every framework and macOS library that it lacks, none of which is used here.
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            import coremltools
    except ImportError as error:
        cause = "" if error.name == "coremltools" else f", which fails to load ({error})"
        raise UsageError(
            f"an .mlpackage needs coremltools{cause}; in tdtools' folder, run:"
            " pip install '.[coreml]' (with pipx: pipx install --force '.[coreml]')"
        ) from error
    finally:
        logging.disable(silenced)
    return coremltools.proto

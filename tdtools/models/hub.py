"""Reads a repository on the Hugging Face Hub, without its weights."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tdtools.errors import Error, FormatError

SCHEME = "hf://"
# A larger file holds weights, whatever its name.
MAX_DESCRIPTION_BYTES = 64 << 20
_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:/(?P<inside>[^@]*))?(?:@(?P<revision>.+))?")
_WORKERS = 8
_TIMEOUT_SECONDS = 30


def is_hub(path: str) -> bool:
    """Say whether a path names a repository on the Hub."""
    return path.startswith(SCHEME)


class Mirror(NamedTuple):
    """A temporary copy of a repository, in which `root` is the place that its URL names.

    `url_of` gives the URL of a path in it, and `failures` says why some files were not fetched.
    """

    root: Path
    url_of: Callable[[Path], str]
    failures: Mapping[Path, str]


@contextmanager
def mirror(url: str, is_opened: Callable[[Path], bool]) -> Iterator[Mirror]:
    """Yield a copy that the readers of models take as they take a folder on disk.

    Every file is there, but is empty unless it `is_opened`. A checkpoint has only its header.
    """
    raise NotImplementedError
    yield


@contextmanager
def _requesting(path: str) -> Iterator[None]:
    """Turn the client's exceptions, whose classes depend on its HTTP library, into ours."""
    try:
        yield
    except FormatError as error:
        error.path = error.path or path
        raise
    except Error:
        raise
    except Exception as error:
        raise FormatError(_cause(error), path=path) from error


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    said = str(error).strip().partition("\n")[0] or type(error).__name__
    match error:
        case errors.GatedRepoError():
            return f"the repository is gated; accept its terms on the Hub, and {sign_in}"
        case errors.RepositoryNotFoundError():
            return f"there is no such repository; check the name, or if it is private, {sign_in}"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision"
        case errors.HFValidationError():
            return f"not a repository's name: {said}"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set; unset it, or pass a downloaded model"
        case errors.SafetensorsParsingError():
            return "its header is damaged, or over the limit of the Hub's client"
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _cause(error.__cause__)
        case errors.HfHubHTTPError() if error.response is not None:
            return f"{constants.ENDPOINT} answered with status {error.response.status_code}"
    return f"cannot reach or read {constants.ENDPOINT}: {said}"

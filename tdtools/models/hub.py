"""Reads a repository on the Hugging Face Hub, without its weights."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tdtools import filetypes, wording
from tdtools.documents import parse_json
from tdtools.errors import FormatError, UsageError
from tdtools.extras import needing_extra
from tdtools.models import checkpoint, safetensors
from tdtools.models.config import CONFIG
from tdtools.models.other_files import lfs_pointer

# A larger file holds weights, whatever its name.
MAX_DESCRIPTION_BYTES = 64 << 20
_USUAL_HEADER_BYTES = 100_000
_WORKERS, _RETRIES, _TIMEOUT_SECONDS = 8, 3, 30
_SITE = re.compile(r"hf://|https?://(www\.)?(huggingface|hf)\.co/")
_REPO = r"(?:models/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION, _INSIDE = r"(?P<revision>refs/\w+/[^/]+|[^/]+)", r"(?:/(?P<inside>.*))?"
_FORMS = (
    rf"hf://{_REPO}/(?P<inside>[^@]*)@(?P<revision>.+)",
    rf"hf://{_REPO}(?:@{_REVISION})?{_INSIDE}",
    rf"http.*?\.co/{_REPO}(?:/(?:tree|blob|resolve|raw)/{_REVISION}{_INSIDE})?/?",
)


def is_hub(path: str) -> bool:
    """Say whether a path names a repository on the Hub."""
    return bool(_SITE.match(path))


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

    Only the files that `is_opened` accepts are fetched, and of a checkpoint only its header. Each
    other file becomes a Git LFS pointer.
    """
    place = _parse(url)
    with TemporaryDirectory(prefix="tdtools-") as scratch:
        with needing_extra("hub", url):
            try:
                copy = _copy(Path(scratch), is_opened, *place)
            except ImportError:
                raise
            except Exception as error:  # the client's classes depend on its HTTP library
                missing = Path(scratch, ".missing")
                copy = Mirror(missing, lambda _: url, {missing: _cause(error)})
        yield copy


def _parse(url: str) -> tuple[str, str | None, str]:
    """Return the repository, the revision and the path that a URL names."""
    if (kind := _SITE.sub("", url).partition("/")[0]) in ("datasets", "spaces", "buckets"):
        raise UsageError(f"{url}: tdtools reads the Hub's models, not its {kind}")
    text = url if url.startswith("hf://") else unquote(re.split("[?#]", url)[0])
    if not (parts := next(filter(None, (re.fullmatch(form, text) for form in _FORMS)), None)):
        raise UsageError(f"{url}: write a repository as hf://ORG/NAME[@REVISION][/PATH]")
    revision = parts["revision"] and unquote(parts["revision"])
    return parts["repo"], revision, (parts["inside"] or "").strip("/")


def _copy(
    scratch: Path, is_opened: Callable[[Path], bool], repo: str, revision: str | None, inside: str
) -> Mirror:
    from huggingface_hub import HfApi, constants, errors, hf_hub_url
    from huggingface_hub.hf_api import RepoFile

    # HfApi.model_info asks the same, but does not wait when the client is over its rate limit.
    api = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision or 'main', safe='')}"
    try:
        commit = parse_json(_first_bytes(api, MAX_DESCRIPTION_BYTES, is_file=False))["sha"]
    except errors.RevisionNotFoundError:
        if not (revision and inside):
            raise
        more, _, rest = inside.partition("/")  # a branch's name may have slashes
        return _copy(scratch, is_opened, repo, f"{revision}/{more}", rest)
    top = scratch / repo  # the repository may be one model, known by its suffix
    root, failures, outages = top / inside, dict[Path, str](), list[str]()
    listing = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
    files = {top / file.path: file for file in listing if isinstance(file, RepoFile)}
    if any(top not in path.parents or ".." in path.relative_to(top).parts for path in files):
        raise FormatError("it lists a file that is not inside it")
    if not (below := [path for path in files if path.is_relative_to(root)]):
        raise FormatError("the repository has no files there")

    def fetch(path: Path) -> tuple[Path, bytes]:
        # A file that is named may be a config, whatever it is called.
        is_named = path == root and not filetypes.not_a_model_by_name(path.name)
        if not (file := files[path]).size:
            return path, b""
        if not (is_named or is_opened(path)):
            # If the URL names this file, a pointer would make the error advise `git lfs pull`.
            return path, b"\0" if path == root else lfs_pointer(file.size)
        try:
            if not outages:  # after an outage, each further file would only time out too
                return path, _read(hf_hub_url(repo, file.path, revision=commit), file.size)
            failures[path] = outages[0]
        except Exception as error:
            failures[path] = _cause(error)
            if _status(error) in (None, 429, 503) and not isinstance(error, FormatError):
                outages.append(failures[path])
        return path, b"\xff"  # no reader takes this for a good file, as one might an empty file

    def save(paths: Iterable[Path]) -> None:
        with ThreadPool(_WORKERS) as pool:  # a ThreadPoolExecutor would outwait Ctrl-C
            for path, data in pool.imap_unordered(fetch, paths):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:  # two names may differ only in case
                    file.write(data)

    save(below)
    if root in files and checkpoint.recognises(root):
        shards = [] if checkpoint.is_shard(root) else checkpoint.parts(root)
        save(files.keys() & {root.with_name(CONFIG), *shards} - {root})
    url = f"hf://{repo}@{revision}" if revision else f"hf://{repo}"
    return Mirror(root, lambda path: "/".join([url, *path.relative_to(top).parts]), failures)


def _read(url: str, size: int) -> bytes:
    """Return a checkpoint's header, or the whole of another file."""
    if url.lower().endswith(safetensors.SUFFIX):
        data = _first_bytes(url, _USUAL_HEADER_BYTES)
        end = 8 + int.from_bytes(data[:8], "little")
        if data[8:9] != b"{" or end - 8 > safetensors.MAX_HEADER_BYTES:
            return data  # its reader says what it is
        return data[:end] if end <= len(data) else _first_bytes(url, end)
    if size <= MAX_DESCRIPTION_BYTES:
        data = _first_bytes(url, MAX_DESCRIPTION_BYTES + 1)
        if len(data) <= MAX_DESCRIPTION_BYTES:
            return data
    limit = wording.byte_size(MAX_DESCRIPTION_BYTES)
    raise FormatError(f"no file over {limit} is fetched; download the model")


def _first_bytes(url: str, length: int, *, is_file: bool = True) -> bytes:
    """Return the start of an answer, and read no further even if the server sends more."""
    client: Any = import_module("huggingface_hub.utils")
    wanted = {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"} if is_file else {}
    data = bytearray()
    with client.http_stream_backoff(
        "GET",
        url,
        headers=client.build_hf_headers() | wanted,
        timeout=_TIMEOUT_SECONDS,
        max_retries=_RETRIES,
        retry_on_exceptions=(),  # with no Hub, fail at once
        retry_on_status_codes=(429, *range(500, 600)),
    ) as answer:
        client.hf_raise_for_status(answer)
        chunks = answer.iter_bytes()
        while len(data) <= length and (chunk := next(chunks, b"")):
            data += chunk
    return bytes(data[:length])


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    said = str(error).strip().partition("\n")[0] or type(error).__name__
    match error:
        case FormatError():
            return error.cause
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
        case OSError(filename=str()):
            return f"cannot make a temporary copy of it: {error.strerror}"
    if status := _status(error):
        return f"{constants.ENDPOINT} answered with status {status}"
    return f"cannot reach or read {constants.ENDPOINT}: {said}"

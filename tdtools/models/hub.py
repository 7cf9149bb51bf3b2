"""Reads a repository on the Hugging Face Hub, without its weights."""

import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from tdtools import filetypes, wording
from tdtools.errors import Error, FormatError, UsageError
from tdtools.extras import needing_extra, quietly
from tdtools.files import reading
from tdtools.models import safetensors
from tdtools.models.checkpoint import read_files, read_folder
from tdtools.models.config import CONFIG, Config, derive, read_object
from tdtools.models.coreml.load import UNREAD_SUFFIXES
from tdtools.models.layers import Model
from tdtools.models.safetensors import Tensors
from tdtools.wording import first_few

SCHEME = "hf://"
# A larger file holds weights, whatever its name.
MAX_DESCRIPTION_BYTES = 64 << 20
_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:/(?P<inside>[^@]*))?(?:@(?P<revision>.+))?")
_OLDER_NETWORK = "model.espresso.net"
_WORKERS = 8
_TIMEOUT_SECONDS = 30


def is_hub(path: str) -> bool:
    """Say whether a path names a repository on the Hub."""
    return path.startswith(SCHEME)


@contextmanager
def fetch(url: str) -> Iterator[Model | Path]:
    """Yield the model at hf://ORG/NAME[/PATH][@REVISION].

    For Core ML models, yield a temporary folder that holds their program descriptions.
    """
    with TemporaryDirectory(prefix="tdtools-") as scratch:
        with needing_extra("hub", url), quietly():
            found = _Repository(url, Path(scratch)).read()
        yield found


class _Repository:
    """One folder of a repository. It serves as a checkpoint's `Folder`."""

    names: Collection[str]

    def __init__(self, url: str, scratch: Path) -> None:
        from huggingface_hub import HfApi

        if not (parts := _URL.fullmatch(url)):
            raise UsageError(f"{url}: write a repository as hf://ORG/NAME[/PATH][@REVISION]")
        self._url, self._repo, self._revision = url, parts["repo"], parts["revision"]
        self._api, self._scratch = HfApi(), scratch
        with _requesting(url):
            # Unlike list_repo_tree, this does not spend 20 seconds on retries when there is no Hub.
            info = self._api.model_info(
                self._repo, revision=self._revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        sizes = {PurePosixPath(file.rfilename): file.size or 0 for file in info.siblings or ()}
        inside = PurePosixPath(parts["inside"] or "")
        self._file = inside.name if inside in sizes else None
        self._folder = inside.parent if self._file else inside
        self._sizes = {
            str(path.relative_to(self._folder)): size
            for path, size in sizes.items()
            if path.is_relative_to(self._folder) and not {"..", "/", "//"} & set(path.parts)
        }
        self.names = [name for name in self._sizes if "/" not in name]

    def read(self) -> Model | Path:
        """Return the checkpoint if there is one, else the Core ML models, else the config."""
        if self._file and safetensors.is_part(self._file):
            return read_files(self, [self._file])._replace(path=self._url)
        names = [self._file] if self._file else list(self._sizes)
        descriptions = [name for name in names if self._is_description(name)]
        if any(safetensors.is_part(name) for name in names if "/" not in name):
            model = read_folder(self)
            notes = [*model.notes]
            if descriptions:
                folder = self.path(descriptions[0].partition("/")[0])
                notes.append(f"The repository also has a Core ML model, in {folder}.")
            return model._replace(path=self._url, notes=notes)
        if descriptions:
            return self._mirror(descriptions, names)
        try:
            if CONFIG not in names:
                raise FormatError("it has no Core ML model, .safetensors checkpoint or config.json")
            return derive(self.read_json(CONFIG, f"a {CONFIG}"), self._url)
        except FormatError as error:
            raise FormatError(self._why_not(names, error.cause), path=self._url) from error

    def path(self, name: str = "") -> str:
        revision = f"@{self._revision}" if self._revision else ""
        return f"{SCHEME}{self._repo / self._folder / name}{revision}"

    def read_json(self, name: str, what: str) -> Config:
        try:
            with reading(self._download(name)) as file:
                return read_object(file, what)
        except FormatError as error:
            raise FormatError(error.cause, path=self.path(name)) from error

    def read_headers(self, names: Sequence[str]) -> Iterable[Tensors]:
        with ThreadPoolExecutor(_WORKERS) as pool:
            return list(pool.map(self._read_header, names))

    def _read_header(self, name: str) -> Tensors:
        with _requesting(self.path(name)):
            header = self._api.parse_safetensors_file_metadata(
                self._repo, str(self._folder / name), revision=self._revision
            )
            return {
                key: safetensors.parse_tensor(key, tensor.dtype, tensor.shape, header.metadata)
                for key, tensor in header.tensors.items()
            }

    def _is_description(self, name: str) -> bool:
        path = self._folder / name
        if path.name == "Manifest.json":
            inside = str(PurePosixPath(name).with_name("Data") / "com.apple.CoreML")
            return any(other.startswith(inside) for other in self._sizes)
        is_specification = path.suffix == ".mlmodel" and path.parent.name == "com.apple.CoreML"
        return is_specification or path.name in ("model.mil", _OLDER_NETWORK)

    def _mirror(self, descriptions: Sequence[str], names: Sequence[str]) -> Path:
        """Fetch the descriptions. An empty file stands for each model that cannot be read."""
        with ThreadPoolExecutor(_WORKERS) as pool:
            list(pool.map(self._download, descriptions))
        for name in names:
            if name.lower().endswith(UNREAD_SUFFIXES):
                path = self._scratch / self._folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        # The client's own records mirror the folders of the models, and would be taken for them.
        shutil.rmtree(self._scratch / ".cache", ignore_errors=True)
        return self._scratch / self._folder

    def _download(self, name: str) -> Path:
        if self._sizes[name] > MAX_DESCRIPTION_BYTES:
            size, limit = map(wording.byte_size, (self._sizes[name], MAX_DESCRIPTION_BYTES))
            cause = f"it takes {size}, and no file over {limit} is fetched; download the model"
            raise FormatError(cause, path=self.path(name))
        with _requesting(self.path(name)):
            return Path(
                self._api.hf_hub_download(
                    self._repo,
                    str(self._folder / name),
                    revision=self._revision,
                    local_dir=self._scratch,
                )
            )

    def _why_not(self, names: Sequence[str], cause: str) -> str:
        """Return the most useful account of a folder in which nothing could be read."""
        if not names:
            return "the repository has no files there"
        if nested := {name.rpartition("/")[0] for name in names if safetensors.is_part(name)}:
            folders = first_few([self.path(folder) for folder in sorted(nested)])
            return f"its checkpoints are in folders; pass one of them: {folders}"
        for name in sorted(names, key=self._sizes.__getitem__, reverse=True):
            paths = [*reversed(PurePosixPath(name).parents), PurePosixPath(name)]
            for path in map(str, paths):
                if what := filetypes.not_a_model_by_name(path):
                    return f"it has no ML program or .safetensors checkpoint. As for {path}, {what}"
        return cause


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

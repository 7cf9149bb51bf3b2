"""Reads a checkpoint: one .safetensors file, the shards of one, or an index of them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path

from tdtools import wording
from tdtools.errors import FormatError
from tdtools.files import reading
from tdtools.models import safetensors
from tdtools.models.config import CONFIG, Config, read_object
from tdtools.models.layers import Model
from tdtools.models.tensors import model_of

_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_SHARDS = 10_000
_OTHER_HALF = {"lora_A": "lora_B", "lora_a": "lora_b", "lora_down": "lora_up"}
_LORA = re.compile("|".join(_OTHER_HALF))
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6}).*\.safetensors)")


def recognises(path: Path) -> bool:
    return path.name.lower().endswith((safetensors.SUFFIX, _INDEX_SUFFIX))


def is_shard(path: Path) -> bool:
    return bool(_SHARD.fullmatch(path.name))


def parts(path: Path) -> list[Path]:
    """Return the files of the checkpoint that `path` is the index or a part of."""
    with suppress(FormatError):  # `read` reports it
        return _files(path)
    return []


def read(path: Path) -> Model:
    """Return the layers of the whole checkpoint that `path` is the index or a part of."""
    return _model_in(_files(path), _weight_map(path))


def read_shard(path: Path) -> Model:
    """Return the layers of one shard alone."""
    model = _model_in([path], {})
    if len(_files(path)) == 1:
        return model
    note = "This is one shard of the checkpoint. Its folder gives the whole model."
    return model._replace(notes=[note, *model.notes], has_token_rate=False)


def _files(path: Path) -> list[Path]:
    if shard := _SHARD.fullmatch(path.name):
        stem, number, rest, count = shard.groups()
        if int(count) > _MAX_SHARDS:
            raise FormatError(f"it is one of over {_MAX_SHARDS:,} shards, the limit")
        first = 0 if int(number) == 0 else 1
        numbers = sorted({*range(first, first + int(count)), int(number)})
        return [path.with_name(f"{stem}{each:0{len(number)}}{rest}") for each in numbers]
    return [path.with_name(name) for name in sorted(set(_weight_map(path).values()))] or [path]


def _weight_map(path: Path) -> dict[str, str]:
    """Return the file of each tensor that an index lists, or nothing if `path` is no index."""
    if not path.name.lower().endswith(_INDEX_SUFFIX):
        return {}
    files = read_object(path, "a checkpoint's index").get("weight_map")
    if not isinstance(files, dict) or {type(name) for name in files.values()} != {str}:
        raise FormatError("not a checkpoint's index: it has no weight_map to its files")
    if any(not name or name != Path(name).name or "\0" in name for name in files.values()):
        raise FormatError("it lists shards that are not beside it")
    return files


def _model_in(files: Sequence[Path], listed: Mapping[str, str]) -> Model:
    """Return the layers in those files that can be read, named by the config beside them."""
    tensors: safetensors.Tensors = {}
    unread = []
    present = [file for file in files if file.exists()] if len(files) > 1 else files
    if missing := sorted(set(files).difference(present)):
        cause = f"it has only {len(present):,} of {len(files):,} shards; download the rest"
        unread.append(FormatError(cause, path=str(missing[0])))
    for path in present:
        try:
            with reading(path) as file:
                tensors |= safetensors.read_header(file)
        except FormatError as error:
            unread.append(error)
    if not unread and (absent := [name for name in listed if name not in tensors]):
        cause = f"it lacks {wording.first_few(absent)}, which its index lists; download it again"
        unread.append(FormatError(cause, path=str(files[0].with_name(listed[absent[0]]))))
    config: Config = {}
    if tensors and (beside := files[0].with_name(CONFIG)).is_file():
        try:
            config = read_object(beside)
        except FormatError as error:
            unread.append(error)
    model = model_of(tensors, config)
    return model._replace(
        unread=unread,
        has_token_rate=model.has_token_rate and not unread,
        parameters=sum(prod(tensor.shape) for tensor in tensors.values()),
        adapts=list(_adapted(tensors)),
    )


def _adapted(tensors: safetensors.Tensors) -> Iterator[tuple[int, int]]:
    """Yield the inputs and outputs of each layer for which there is a pair of LoRA matrices."""
    for name, tensor in tensors.items():
        other = _LORA.sub(lambda half: _OTHER_HALF[half[0]], name)
        if other != name and other in tensors:
            yield max(tensor.shape, default=0), max(tensors[other].shape, default=0)

"""Tells whether a file that no reader takes may hold a layer on the notch."""

import re
from mimetypes import MimeTypes
from pathlib import Path

from tdtools import filetypes, notch
from tdtools.files import Input

_LFS_POINTER = re.compile(rb"version https://git-lfs.*\ssize (\d{1,20})\s*", re.DOTALL)
_SAMPLE_BYTES = 4096
_MEDIA_TYPES = MimeTypes()
_OTHER_MEDIA = re.compile(r"(text|image|audio|video|font)/|application/(json|pdf|wasm|xml)$")
# Media that Python has no type for, libraries, data sets, tokenizers, and what Trainer saves.
_OTHER_NAMES = re.compile(
    r".*\.(mkv|m4[av]|flac|ogg|webp|ipynb|jsonl|log|md|[ot]tf|so[.\d]*|dylib|dll|a|metallib"
    r"|arrow|parquet|sqlite3?|spm)|(tokenizer|spiece|sentencepiece).*\.model.*"
    r"|events\.out\.tfevents.*|optimizer\.(pth?|bin)"
)
_LIBRARIES = (b"\x7fELF", b"!<arch>", *filetypes.THIN_MAGICS, *filetypes.UNIVERSAL_MAGICS)


def lfs_pointer(size: int) -> bytes:
    """Return what stands for a file of this size in a clone that lacks it."""
    return b"version https://git-lfs.github.com/spec/v1\nsize %d\n" % size


def stated_size(file: Input) -> int:
    """Return a file's size, or that of the file which a Git LFS pointer stands for."""
    pointer = file.size() < _SAMPLE_BYTES and _LFS_POINTER.fullmatch(file.read(0, _SAMPLE_BYTES))
    return int(pointer[1]) if pointer else file.size()


def may_hold_layer(file: Input, profile: notch.Profile) -> bool:
    """Say whether a file is large enough, and is not known to be something other than a model."""
    # The smallest layer in the notch, if it is stored in 4 bits and will run in fp16.
    lane = profile.period_bytes - profile.notch_lines * notch.LINE_BYTES
    if stated_size(file) < notch.CORES * lane // 4:
        return False
    name = Path(file.name).name.lower()
    if _OTHER_NAMES.fullmatch(name) or _OTHER_MEDIA.match(_MEDIA_TYPES.guess_type(name)[0] or ""):
        return False
    if filetypes.what_is(name) or stated_size(file) != file.size():
        return True
    # The sample is from the middle, since a model may begin with a header of text.
    sample = file.read(file.size() // 2, _SAMPLE_BYTES)
    is_text = len(sample.split()) > 1 and not re.search(rb"[\0-\x08\x0e-\x1a]", sample)
    return not is_text and not file.read(0, 8).startswith(_LIBRARIES)

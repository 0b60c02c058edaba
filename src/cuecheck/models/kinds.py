"""What a file is, by its first bytes, so that one of the wrong kind can be named."""

import hashlib
import re
import zipfile
from enum import Enum
from pathlib import Path

from cuecheck.core.errors import InputError

_AGAIN = "Copy or download it again."
_AS_WEIGHTS = "Name its architecture as MODEL, such as timm:resnet18, and pass it with --weights."


class Kind(Enum):
    """What the file is, and what to do with it."""

    EMPTY = "empty", _AGAIN
    POINTER = "a Git LFS pointer to the real file", "Fetch that with: git lfs pull"
    PAGE = "a web page, as a failed download leaves", _AGAIN
    CUT = "cut short or damaged", _AGAIN
    CHECKPOINT = "a checkpoint", _AS_WEIGHTS
    SAFETENSORS = "a safetensors file", _AS_WEIGHTS
    TORCHSCRIPT = (
        "a whole TorchScript model",
        "Return torch.jit.load(...) from a function, and name that as FILE.py:FUNCTION.",
    )
    PROGRAM = "a program from torch.export", "Name it FILE.pt2, and give it as MODEL with --trust."
    ONNX = "an ONNX model", "Name it FILE.onnx, and give it as MODEL."
    KERAS = "a Keras or TensorFlow Lite model", "Convert it to ONNX, and give that as MODEL."
    ARCHIVE = "an archive", "Unpack it, and name the model's file."
    UNKNOWN = "not a model file", "Check the path."

    def refusal(self, path: Path, wanted: str) -> InputError:
        what, mend = self.value
        return InputError(f"{path} cannot be read as {wanted}: it is {what}. {mend}")


_OPENINGS = {
    rb"\Z": Kind.EMPTY,
    rb"version https://git-lfs": Kind.POINTER,
    rb"(?i:\s*<(!doctype|html|\?xml))": Kind.PAGE,
    rb'.{4}\x00{4}\{\s*"': Kind.SAFETENSORS,
    rb"\x80[\x02-\x05]": Kind.CHECKPOINT,
    rb"\x89HDF|.{4}TFL3": Kind.KERAS,
    rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar": Kind.ARCHIVE,
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": Kind.ONNX,  # ir_version, then another field
}
_MEMBERS = {
    "archive_format": Kind.PROGRAM,
    "serialized_exported_program.json": Kind.PROGRAM,
    "constants.pkl": Kind.TORCHSCRIPT,
    "data.pkl": Kind.CHECKPOINT,
    "model.weights.h5": Kind.KERAS,
}


def kind_of(path: Path) -> Kind:
    try:
        with path.open("rb") as file:
            opening = file.read(512)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error
    if not opening.startswith(b"PK\x03\x04"):
        found = (kind for start, kind in _OPENINGS.items() if re.match(start, opening, re.DOTALL))
        return next(found, Kind.UNKNOWN)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return Kind.CUT
    return next((kind for name, kind in _MEMBERS.items() if name in members), Kind.ARCHIVE)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Recognising a model's file by its first bytes, and reading one without running its code."""

import argparse
import datetime
import hashlib
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from enum import Enum
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.torch_version import TorchVersion

from cuecheck.core.errors import InputError, brief

_AGAIN = "Copy or download it again."
_AS_WEIGHTS = "Name its architecture as MODEL, such as timm:resnet18, and pass it with --weights."
_DICTIONARIES = (
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "easydict.EasyDict",
)


class FileType(Enum):
    """Each value holds two parts of a message: what the file is, and what to do with it."""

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

    def error(self, path: Path, wanted: str) -> InputError:
        what, mend = self.value
        return InputError(f"{path} cannot be read as {wanted}: it is {what}. {mend}")


_MAGIC_BYTES = {
    rb"\Z": FileType.EMPTY,
    rb"version https://git-lfs": FileType.POINTER,
    rb"(?i:\s*<(!doctype|html|\?xml))": FileType.PAGE,
    rb'.{4}\x00{4}\{\s*"': FileType.SAFETENSORS,
    rb"\x80[\x02-\x05]": FileType.CHECKPOINT,
    rb"\x89HDF|.{4}TFL3": FileType.KERAS,
    rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar": FileType.ARCHIVE,
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": FileType.ONNX,  # ir_version, then another field
}
_ZIP_MEMBERS = {
    "archive_format": FileType.PROGRAM,
    "serialized_exported_program.json": FileType.PROGRAM,
    "constants.pkl": FileType.TORCHSCRIPT,
    "data.pkl": FileType.CHECKPOINT,
    "model.weights.h5": FileType.KERAS,
}


def file_type(path: Path) -> FileType:
    try:
        with path.open("rb") as file:
            opening = file.read(512)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error
    if not opening.startswith(b"PK\x03\x04"):
        found = (
            kind for start, kind in _MAGIC_BYTES.items() if re.match(start, opening, re.DOTALL)
        )
        return next(found, FileType.UNKNOWN)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return FileType.CUT
    return next((kind for name, kind in _ZIP_MEMBERS.items() if name in members), FileType.ARCHIVE)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_content(path: Path, trust: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give --weights a checkpoint or safetensors file.")
    kind = file_type(path)
    if kind not in (FileType.CHECKPOINT, FileType.SAFETENSORS) and not (
        trust and kind is FileType.TORCHSCRIPT
    ):
        raise kind.error(path, "weights")
    try:
        if kind is FileType.SAFETENSORS:
            with safe_open(path, "pt") as tensors:
                return {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
        with (
            path.open("rb") as file,  # by name, torch would go by the suffix
            torch.serialization.safe_globals(_harmless_types()),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=not trust)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise InputError(
                f"{path} holds pickled objects{f' ({named[1]})' if named else ', or is damaged'}, "
                "and loading those can run code. Save only its state_dict, or add --trust if you "
                "know where it came from."
            ) from error
        if isinstance(error, ImportError | AttributeError):
            raise InputError(
                f"{path} holds objects whose code is not here ({brief(error)}). Save only its "
                "state_dict, or load it in a function named as FILE.py:FUNCTION."
            ) from error
        raise InputError(
            f"{path} cannot be read as weights ({brief(error)}). Copy or download it again."
        ) from error


def _harmless_types() -> list[Any]:
    """The types that training scripts store beside the weights, and that are safe to unpickle."""
    builders = [np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]]
    from_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders if callable(f)]
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefdUS"]
    settings = [argparse.Namespace, SimpleNamespace, TorchVersion]
    times = [datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone]
    # These are read as plainer types, which exist on every platform and do nothing.
    paths = [
        (PurePosixPath, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    ]
    dictionaries = [(OrderedDict, name) for name in _DICTIONARIES]
    unused = [(_empty, f"builtins.{name}") for name in ("list", "dict", "int", "float")]
    plainer = [*paths, *dictionaries, (_empty, "collections.defaultdict"), *unused]
    return [np.ndarray, np.dtype, *builders, *from_numpy_1, *dtypes, *settings, *times, *plainer]


def _empty(*_: object) -> dict[Any, Any]:
    return {}

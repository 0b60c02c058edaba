"""Reading a checkpoint's content without running its code."""

import argparse
import datetime
import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.torch_version import TorchVersion

from cuecheck.core.errors import InputError, brief
from cuecheck.models.kinds import Kind, kind_of

_DICTIONARIES = (
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "easydict.EasyDict",
)


def read_content(path: Path, trust: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give --weights a checkpoint or safetensors file.")
    kind = kind_of(path)
    if kind not in (Kind.CHECKPOINT, Kind.SAFETENSORS) and not (trust and kind is Kind.TORCHSCRIPT):
        raise kind.refusal(path, "weights")
    try:
        if kind is Kind.SAFETENSORS:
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
    """What training scripts commonly store beside the weights."""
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

"""Weights as training scripts save them."""

import argparse
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief, listing

_PLAIN_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    note: str

    def head_size(self, module: nn.Module) -> int | None:
        """The number of classes in the file, if the module's last layer has another."""
        own = module.state_dict()
        saved = self._renamed_for(own)
        resized = {
            len(saved[key])
            for key in own.keys() & saved.keys()
            if saved[key].shape[:1] != own[key].shape[:1] and saved[key].ndim
        }
        return resized.pop() if len(resized) == 1 else None

    def load_into(self, module: nn.Module, source: str) -> None:
        """Strictly: a model with some random weights would give plausible, wrong numbers."""
        own = module.state_dict()
        saved = self._renamed_for(own)
        for key in own.keys() - saved.keys():
            if key.endswith("num_batches_tracked"):  # older files lack it; eval ignores it
                saved[key] = own[key]
        problems = [
            f"{what} {listing(keys, 3)}"
            for what, keys in (
                ("the file lacks", [key for key in own if key not in saved]),
                ("the model lacks", [key for key in saved if key not in own]),
            )
            if keys
        ]
        problems += [
            f"'{key}' is {list(saved[key].shape)} in the file and {list(own[key].shape)} "
            "in the model"
            for key in own
            if key in saved and saved[key].shape != own[key].shape
        ][:1]
        if problems:
            mend = "Name the architecture that these weights were trained with."
            if source.startswith("hf:"):
                mend = (
                    "Name the folder that save_pretrained wrote, as hf:FOLDER, with no --weights."
                )
            raise InputError(f"{self.path} does not fit {source}: {'; '.join(problems)}. {mend}")
        module.load_state_dict(saved)

    def _renamed_for(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Drop the prefix that DataParallel, Lightning or torch.compile put on the keys."""
        tensors = {key.replace("_orig_mod.", ""): value for key, value in self.tensors.items()}
        first = next(iter(own), "")
        prefixes = {""} | {key.removesuffix(first) for key in tensors if key.endswith(f".{first}")}
        fits = {prefix: sum(prefix + key in tensors for key in own) for prefix in prefixes}
        best = sorted(prefix for prefix in prefixes if fits[prefix] == max(fits.values()))
        if len(best) > 1 and best[0]:
            raise InputError(
                f"{self.path} holds several networks, under {listing(best)}. "
                "Save the state_dict of the one to audit in a file of its own."
            )
        prefix = best[0]
        layers = [k for k, value in tensors.items() if value.ndim > 1 and k.endswith(".weight")]
        if outside := [key for key in layers if not key.startswith(prefix)]:
            raise InputError(
                f"{self.path} has layers outside '{prefix}' that the model lacks: "
                f"{listing(outside, 3)}. Build the whole network with FILE.py:FUNCTION, or save "
                "the state_dict of the part to audit."
            )
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def read_checkpoint(path: Path, *, ema: bool, trust: bool) -> Checkpoint:
    content = _read(path, trust)
    note = f"Weights from {path}."
    averaged = next((key for key in _EMA_KEYS if _holds_weights(content, key)), None)
    plain = next((key for key in _PLAIN_KEYS if _holds_weights(content, key)), None)
    if key := ((averaged or plain) if ema else (plain or averaged)):
        content = content[key]
        note = f"Weights from {path}, under '{key}'."
    if isinstance(content, nn.Module):
        content = content.state_dict()
    entries = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(key): value for key, value in entries if isinstance(value, Tensor)}
    if not tensors:
        inside = listing(content) if isinstance(content, Mapping) else type(content).__name__
        raise InputError(
            f"{path} holds no weights that can be found (it holds {inside}). "
            "Save them with torch.save(model.state_dict(), FILE)."
        )
    # Lightning keeps both networks in one state_dict, under prefixes such as model_ema.
    inline = {k: value for k, value in tensors.items() if re.match(r"(\w+_)?ema(_\w+)?\.", k)}
    both = 0 < len(inline) < len(tensors)
    if ema and not (averaged or inline):
        raise InputError(f"{path} holds no EMA weights. Leave --ema out.")
    if both:
        tensors = inline if ema else {k: v for k, v in tensors.items() if k not in inline}
    if ema:
        note += " They are the EMA weights."
    elif both or averaged not in (None, key):
        note += " It also holds EMA weights, which --ema would use."
    return Checkpoint(path, tensors, note)


def _holds_weights(content: object, key: str) -> bool:
    inner = content.get(key) if isinstance(content, Mapping) else None
    return isinstance(inner, Mapping | nn.Module)


def _read(path: Path, trust: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give --weights a checkpoint or safetensors file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_harmless_types()):
            return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds pickled objects, and loading those can run code. "
                "Save only its state_dict, or add --trust if you know where it came from."
            ) from error
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a whole TorchScript model, not weights. "
                "Return torch.jit.load(...) from a function, and name that as FILE.py:FUNCTION."
            ) from error
        cause = "not a checkpoint" if isinstance(error, pickle.UnpicklingError) else brief(error)
        raise InputError(
            f"{path} cannot be read as weights ({cause}). Copy or download it again."
        ) from error


def _harmless_types() -> list[Any]:
    """What training scripts commonly store beside the weights."""
    builders = [np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]]
    from_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders if callable(f)]
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    return [argparse.Namespace, np.ndarray, np.dtype, *builders, *from_numpy_1, *dtypes]

"""Finding a network's weights in a training script's checkpoint, and loading them strictly."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cuecheck.core.errors import InputError, listing
from cuecheck.models import class_lists
from cuecheck.models.labels import Vocabulary, vocabulary_of
from cuecheck.models.model_files import read_content

_PLAIN_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema")
_EMA = r"(\w+_)?ema(_\w+)?"
# DataParallel, torch.compile, FSDP and activation checkpointing each wrap any part.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")
_COUNTERS = ("total_ops", "total_params", "n_averaged")  # of thop, and of weight averaging
_DEEPEST = 3


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    note: str
    classes: Vocabulary | None = None

    def head_size(self, module: nn.Module) -> int | None:
        """The number of classes in the file, if the module's last layer has another."""
        own = module.state_dict()
        saved = self.renamed_for(own)
        resized = {
            len(saved[key])
            for key in own.keys() & saved.keys()
            if saved[key].shape[:1] != own[key].shape[:1]
            and saved[key].ndim
            and "aux" not in key.lower()
        }
        return resized.pop() if len(resized) == 1 else None

    def lacks_only_head(self, module: nn.Module) -> bool:
        own = module.state_dict()
        saved = self.renamed_for(own)
        missing = {key for key in own.keys() - saved.keys() if not _is_step_count(key)}
        return bool(missing) and missing == _head_keys(module) and saved.keys() <= own.keys()

    def load_into(self, module: nn.Module, source: str, *, headless: bool = False) -> list[str]:
        """Load the weights strictly, since a partly random model gives plausible, wrong numbers.

        Returns a note on any tensors that lie outside the network.
        """
        own = module.state_dict()
        saved = self.renamed_for(own)
        used = {id(tensor) for tensor in saved.values()}
        spare = [
            k for k, t in self.tensors.items() if id(t) not in used and not k.endswith(_COUNTERS)
        ]
        spared = _head_keys(module) if headless else set()
        saved |= {k: own[k] for k in own.keys() - saved.keys() if _is_step_count(k) or k in spared}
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
            mend = (
                "Name the architecture that these weights were trained with; if you changed its "
                "layers, build it in FILE.py:FUNCTION."
            )
            if source.startswith("hf:"):
                mend = (
                    "Name the folder that save_pretrained wrote, as hf:FOLDER, with no --weights."
                )
            raise InputError(f"{self.path} does not fit {source}: {'; '.join(problems)}. {mend}")
        module.load_state_dict(saved)
        note = (
            f"Left out {listing(spare, 4)}, outside the network. If any of it normalises the "
            "input, give --mean and --std."
        )
        return [note] if spare else []

    def renamed_for(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The saved tensors under the keys of `own`, without the prefixes that wrappers added."""
        if self.tensors.keys() == own.keys():
            return dict(self.tensors)
        tensors = _unwrapped(self.tensors)
        names = _unwrapped({key: key for key in own})
        first = next(iter(names), "")
        prefixes = {""} | {key.removesuffix(first) for key in tensors if key.endswith(f".{first}")}
        fits = {prefix: sum(prefix + key in tensors for key in names) for prefix in prefixes}
        best = sorted(prefix for prefix in prefixes if fits[prefix] == max(fits.values()))
        if len(best) > 1 and best[0]:
            raise _several_networks_error(self.path, best)
        prefix = best[0]
        layers = [
            key
            for key, value in tensors.items()
            if (value.ndim > 1 and key.endswith(".weight")) or key.endswith(".running_mean")
        ]
        if outside := [key for key in layers if not key.startswith(prefix)]:
            raise InputError(
                f"{self.path} has layers outside '{prefix}' that the model lacks: "
                f"{listing(outside, 3)}. Build the whole network with FILE.py:FUNCTION, or save "
                "the state_dict of the part to audit."
            )
        inside = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        return {
            names.get(key, key): value
            for key, value in inside.items()
            if key in names or not key.endswith(_COUNTERS)
        }


def read_checkpoint(path: Path, *, ema: bool, trust: bool) -> Checkpoint:
    whole = content = read_content(path, trust)
    keys: list[str] = []
    averaged: list[str] = []
    while len(keys) < _DEEPEST and (parts := _networks_in(content)):
        here = [key for key in parts if re.fullmatch(_EMA, key.lower())]
        plain = [key for key in parts if key not in here]
        averaged += here
        wanted = (here or plain) if ema else (plain or here)
        known = [key for key in (*_PLAIN_KEYS, *_EMA_KEYS) if key in wanted]
        if not known and len(wanted) > 1:
            raise _several_networks_error(path, wanted)
        keys.append((known or wanted)[0])
        content = parts[keys[-1]]
    if not (tensors := _tensors_in(content)):
        inside = listing(content) if isinstance(content, Mapping) else type(content).__name__
        raise InputError(
            f"{path} holds no weights that can be found (it holds {inside}). "
            "Save them with torch.save(model.state_dict(), FILE)."
        )
    # Lightning keeps both networks in one state_dict, under prefixes such as model_ema.
    inline = {key: value for key, value in tensors.items() if re.match(rf"{_EMA}\.", key)}
    both = 0 < len(inline) < len(tensors)
    if ema and not (averaged or inline):
        raise InputError(f"{path} holds no EMA weights that can be read. Leave --ema out.")
    if both:
        tensors = inline if ema else {k: v for k, v in tensors.items() if k not in inline}
    note = f"Weights from {path}" + (f", under {listing(keys)}." if keys else ".")
    if ema or set(keys) & set(averaged):
        note += " They are the EMA weights."
    elif both or averaged:
        note += " It also holds EMA weights, which --ema would use."
    return Checkpoint(path, tensors, note, _classes_in(whole, tensors))


def _tensors_in(content: object) -> dict[str, Tensor]:
    if isinstance(content, nn.Module):
        content = content.state_dict()
    entries = content.items() if isinstance(content, Mapping) else ()
    return {str(key): value for key, value in entries if isinstance(value, Tensor)}


def _networks_in(content: object, depth: int = _DEEPEST) -> dict[str, Any]:
    """The parts of a dictionary or list that hold weights, as an optimiser's state does not."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or not depth:
        return {}
    return {
        str(key): part
        for key, part in content.items()
        if any(name.endswith("weight") or "." in name for name in _tensors_in(part))
        or (key in (*_PLAIN_KEYS, *_EMA_KEYS) and _tensors_in(part))
        or (isinstance(part, Mapping) and _networks_in(part, depth - 1))
    }


def _classes_in(content: object, tensors: Mapping[str, Tensor]) -> Vocabulary | None:
    """The class names saved beside the weights, if some layer has an output for each."""
    if not isinstance(content, Mapping):
        return None
    sizes = {max(len(tensor), 2) for tensor in tensors.values() if tensor.ndim > 1}
    for holder in (content, content.get("meta"), content.get("hyper_parameters")):
        # 'labels' and 'names' may as well be a batch's, or the layers'.
        for key in class_lists.KEYS if isinstance(holder, Mapping) else ():
            with suppress(InputError):
                if key not in ("labels", "names") and isinstance(holder, Mapping) and key in holder:
                    found = vocabulary_of(holder[key], key)
                    if len(found.names) in sizes and not isinstance(holder[key], Tensor):
                        return found
    return None


def _unwrapped(named: Mapping[str, Any]) -> dict[str, Any]:
    bare = {_WRAPPERS.sub("", key): value for key, value in named.items()}
    return bare if len(bare) == len(named) else dict(named)


def _head_keys(module: nn.Module) -> set[str]:
    layers = [(path, part) for path, part in module.named_modules() if part._parameters]
    if len(layers) < 2 or not isinstance(layers[-1][1], nn.Linear):
        return set()
    return {f"{layers[-1][0]}.{name}" for name in layers[-1][1].state_dict()}


def _is_step_count(key: str) -> bool:
    """Whether the key is a batch norm's counter, which old files lack and eval mode ignores."""
    return key.endswith("num_batches_tracked")


def _several_networks_error(path: Path, keys: list[str]) -> InputError:
    return InputError(
        f"{path} holds several networks, under {listing(keys)}. "
        "Save the state_dict of the one to audit in a file of its own."
    )

"""What tells one model from another in the cache: its weights, its code and its answers."""

import dataclasses
import functools
import hashlib
import itertools
import os
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import InferenceOnly

_AT_ONCE = 4
_SAMPLED = 8
_CHECKED, _CHECKED_FEW = 32, 8  # few under an edit, or if this run has cached them

Structure = str | dict[str, "Structure"]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, Enum)
_PLAIN_TOO = (np.generic, torch.dtype, torch.device)
_ELSEWHERE = {"_parameters", "_buffers", "training"}  # in the weights, or set for each call
_MOST_ITEMS = 2000  # of a collection that holds more than plain values
_DEEPEST = 100
_KNOWN_PACKAGES = {"cuecheck", *sys.stdlib_module_names} - {"__main__"}
_INSTALLED = tuple(
    folder + os.sep
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    if folder
)


class Identity(NamedTuple):
    """The fingerprints under which a model's results are cached."""

    whole: str
    backbone: str  # of all but the head; the same as `whole` if no head was named


def identity_of(model: Classifier, head_path: str | None = None) -> Identity:
    """Fingerprint a model's weights, preprocessing and code, and its outputs for fixed pictures.

    A function may have changed in ways that nothing shows, so it never meets old results.
    """
    model.outputs  # noqa: B018 (whatever a first call sets up belongs to the structure)
    module = model.module
    head = module.get_submodule(head_path) if head_path else None
    before = _structure(module, without=head)
    with heads.recording(head) as calls:
        outputs = [_output_or_error(model, images) for images in _test_images(model.fixed_input())]
    shared = fingerprint(
        module_fingerprint(module, without=head_path) if head_path else weights_fingerprint(model),
        module.nonce if isinstance(module, InferenceOnly) else "",
        dataclasses.asdict(model.spec),
        _unchanged(before, _structure(module, without=head)),
    )
    if head is None:
        return Identity(whole := fingerprint(shared, outputs), whole)
    return Identity(
        fingerprint(shared, outputs, module_fingerprint(head), _structure(head)),
        fingerprint(shared, head_path, [features.cpu().numpy() for features, _ in calls]),
    )


def sample_outputs(model: Classifier, data: ImageSet) -> list[object]:
    """Run the model on a few of the images, so that a cache key can hold its fresh outputs."""
    home, rows = model.fixed_input().device, spread(len(data), _SAMPLED)
    plain = data.without_masks()
    return [
        _output_or_error(model, plain.load(part, model.spec).images.to(home))
        for part in chunks(rows, _AT_ONCE)
    ]


def spread(count: int, most: int) -> Index:
    """Up to `most` evenly spaced rows, which reach every class of a set listed by class."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(np.int64))


def checked_rows(count: int, few: bool) -> Index:
    """Which of `count` recalled images are run again, in case the model has changed unseen."""
    return spread(count, _CHECKED_FEW if few else _CHECKED)


def agree(fresh: Arrays, recalled: Arrays, tolerance: float) -> bool:
    """Whether two sets of `outcomes` match. A near tie may fall either way in another batch."""
    for column, values in fresh.items():
        field, _, edit = column.partition(" ")
        if field == "prediction":
            sure = fresh[f"confidence {edit}"] > 0.5 + tolerance
            if (values != recalled[column])[sure].any():
                return False
        elif not np.allclose(values, recalled[column], rtol=10 * tolerance, atol=tolerance):
            return False
    return True


def _test_images(images: Tensor) -> list[Tensor]:
    """Batches that are plain, grey, dark, bright, flat, half blank, and outside [0, 1]."""
    smooth, coarse, fine, noisy = images
    holed = fine.clone()
    holed[:, : holed.shape[1] // 2] = 0
    return [
        torch.stack([smooth, noisy, fine.mean(0).expand_as(fine), holed]),
        torch.stack([coarse / 8, 1 - coarse / 8, smooth * 0, smooth * 0 + 0.5]),
        torch.stack([3 * coarse - 1, 3 * noisy - 1]),
    ]


def _output_or_error(model: Classifier, images: Tensor) -> object:
    """The model's logits, or the name of the error that it raises."""
    try:
        with torch.no_grad():
            return model(images).cpu().numpy()
    except Exception as error:
        return type(error).__name__


def _structure(module: nn.Module, without: nn.Module | None = None) -> Structure:
    """The code that `module` runs and the values that it reads, apart from its weights."""
    return _StructureReader(without).read(module, 0)


def _unchanged(before: Structure, after: Structure) -> Structure:
    """The parts of a structure that a call left alone, which leaves out counters and logs."""
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        return {key: _unchanged(before[key], after[key]) for key in before}
    return before if before == after else "varies"


def tensor_fingerprint(tensor: Tensor) -> str:
    return fingerprint(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())


class _StructureReader:
    """Follows a module's attributes, classes and functions, and describes each as text."""

    def __init__(self, skipped: object) -> None:
        # It holds the objects themselves, so that no id is used again.
        self._seen: dict[int, object] = {id(skipped): skipped}

    def read(self, value: Any, depth: int) -> Structure:
        try:
            return self._read(value, depth + 1)
        except Exception:  # an object that resists is left to the checks on fresh outputs
            return type(value).__qualname__

    def _read(self, value: Any, depth: int) -> Structure:
        if isinstance(value, _PLAIN + _PLAIN_TOO):
            return repr(value)
        if isinstance(value, list | tuple | set | frozenset | deque | dict):
            return self._collection(value, depth)
        if id(value) in self._seen or depth > _DEEPEST:
            return "seen"
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            return tensor_fingerprint(value)
        if isinstance(value, np.ndarray):
            return repr(value.tolist()) if value.dtype == object else fingerprint(value)
        if isinstance(value, ModuleType):
            return _source_of(value.__name__, getattr(value, "__file__", None))
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, type):
            return self._class(value, depth)
        if isinstance(value, MethodType):
            return self._each([value.__func__, value.__self__], depth)
        if isinstance(value, functools.partial):
            return self._each([value.func, value.args, value.keywords], depth)
        if isinstance(value, staticmethod | classmethod):
            return self.read(value.__func__, depth)
        if isinstance(value, property):
            return self.read(value.fget, depth)
        return self._instance(value, depth)

    def _each(self, values: Iterable[object], depth: int) -> dict[str, Structure]:
        return {str(place): self.read(value, depth) for place, value in enumerate(values)}

    def _named(self, values: Mapping[Any, object], depth: int) -> dict[str, Structure]:
        return {str(name): self.read(value, depth) for name, value in list(values.items())}

    def _collection(self, items: Any, depth: int) -> Structure:
        held = items.values() if isinstance(items, dict) else items
        if all(isinstance(item, _PLAIN) for item in held):
            return repr(sorted(map(repr, items)) if isinstance(items, set | frozenset) else items)
        if id(items) in self._seen or len(items) > _MOST_ITEMS or isinstance(items, set):
            return f"{len(items)} items"
        self._seen[id(items)] = items
        return self._named(items, depth) if isinstance(items, dict) else self._each(items, depth)

    def _function(self, function: FunctionType, depth: int) -> Structure:
        code, space = function.__code__, function.__globals__
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet filled
                cells.append(cell.cell_contents)
        if not _is_users(space.get("__name__"), code.co_filename):  # it may wrap one that is
            wrapped = [cell for cell in cells if isinstance(cell, FunctionType | nn.Module)]
            source = _source_of(space.get("__name__"), code.co_filename)
            return self._each([code.co_qualname, source, wrapped], depth)
        text, names = _code(code)
        used = {name: space[name] for name in names if name in space}
        # Modules that it imports as it runs, and what it takes from the user's modules.
        used |= {f"import {name}": sys.modules[name] for name in names if _is_loaded_own(name)}
        modules = deque((key, one) for key, one in used.items() if isinstance(one, ModuleType))
        while modules and len(used) < _MOST_ITEMS:
            key, module = modules.popleft()
            for name in names if _is_loaded_own(module.__name__) else ():
                if name in vars(module):
                    found = used[f"{key}.{name}"] = vars(module)[name]
                    modules += [(f"{key}.{name}", found)] if isinstance(found, ModuleType) else []
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self._each([text, cells, defaults, used], depth)

    def _class(self, kind: type, depth: int) -> Structure:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        own = _is_users(kind.__module__, file)
        members = {
            name: member
            for name, member in vars(kind).items()
            if (own and not name.startswith(("__", "_abc_")))
            or (isinstance(member, FunctionType) and _is_users(None, member.__code__.co_filename))
        }
        source = _source_of(kind.__module__, file)
        return self._each([kind.__qualname__, source, members, kind.__bases__], depth)

    def _instance(self, value: Any, depth: int) -> Structure:
        if isinstance(value, InferenceOnly):
            return value.digest
        if isinstance(value, torch.jit.ScriptModule):
            return self._each([_script(value), list(value.children())], depth)
        kind, state = type(value), dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            state = {
                # The number of a hook depends on how many came before it, in any module.
                name: list(item.values()) if "hooks" in name and isinstance(item, dict) else item
                for name, item in state.items()
                if name not in _ELSEWHERE and not (isinstance(item, dict | set) and not item)
            }
        elif not (callable(value) or _is_loaded_own(kind.__module__)):
            # A library's logger or trainer leads everywhere, but its settings are plain.
            state = {
                n: v
                for n, v in state.items()
                if isinstance(v, (*_PLAIN, np.ndarray, Tensor, tuple))
            }
        name = getattr(value, "__name__", "") if callable(value) and not state else ""
        return {"kind": self.read(kind, depth), "name": str(name), **self._named(state, depth)}


def _code(code: CodeType) -> tuple[str, list[str]]:
    """A digest that ignores line numbers, and the names that it and its inner functions use."""
    names, constants = set(code.co_names), []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner = _code(constant)
            names.update(inner)
        plain = sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
        constants.append(repr(plain))
    return fingerprint(code.co_code.hex(), code.co_names, constants), sorted(names)


def _script(module: Any) -> str:
    """A TorchScript module's operations, without numbers that differ between processes."""
    if not hasattr(module, "forward"):
        return ""
    return re.sub(r"___torch_mangle_\d+\.|#.*", "", str(module.inlined_graph))


def _is_users(module: str | None, file: str | None) -> bool:
    """Whether the code is the user's own, and not part of Python, Cuecheck or a library."""
    if (module or "").partition(".")[0] in _KNOWN_PACKAGES:
        return _is_shadowing(module, file)
    return not (file or "").startswith((*_INSTALLED, "<frozen"))


def _is_shadowing(module: str | None, file: str | None) -> bool:
    """Whether it is a user's file with a standard module's name, such as code.py."""
    ours = (module or "").partition(".")[0] == "cuecheck"
    return not ours and file is not None and not file.startswith((*_INSTALLED, "<"))


def _is_loaded_own(name: str) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return name == "__main__" or (file is not None and _is_users(name, file))


def _source_of(module: str | None, file: str | None) -> str:
    """A module's version and file hash. A script has neither: most of it is not the model."""
    package = sys.modules.get((module or "").partition(".")[0])
    version = str(vars(package).get("__version__", "")) if package else ""
    if file and file.endswith(".py") and module != "__main__":
        with suppress(OSError):
            status = Path(file).stat()
            return version + _file_digest(file, status.st_mtime_ns, status.st_size)
    return version


@functools.lru_cache(maxsize=1024)
def _file_digest(file: str, *_stamp: int) -> str:
    with Path(file).open("rb") as source:
        return hashlib.file_digest(source, "sha256").hexdigest()


def weights_fingerprint(model: Classifier) -> str:
    """Hash a model's weights, in a way that is the same on every machine."""
    module = model.module
    if isinstance(module, InferenceOnly):
        return fingerprint(module.digest or [module_fingerprint(part) for part in module.inner])
    return module_fingerprint(module)


def module_fingerprint(module: nn.Module, without: str | None = None) -> str:
    """Hash a module's tensors, less those of the part at the path `without` that no other has."""
    once = without is None
    tensors = itertools.chain(
        module.named_parameters(remove_duplicate=once), module.named_buffers(remove_duplicate=once)
    )
    kept = (pair for pair in tensors if once or not pair[0].startswith(f"{without}."))
    return fingerprint([(name, tensor_fingerprint(tensor)) for name, tensor in kept])

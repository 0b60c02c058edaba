"""Building a network from timm, torchvision, the built-in ones or the user's Python file."""

import importlib.util
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cuecheck.core.errors import InputError, brief, choices
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec, parse_colour, parse_size
from cuecheck.models.builtin import BUILTIN
from cuecheck.models.checkpoints import Checkpoint
from cuecheck.models.labels import Vocabulary, imagenet_vocabulary
from cuecheck.models.outputs import WrappedFunction
from cuecheck.models.preprocessing import match_transform
from cuecheck.results.record import TrainingRecord

Arguments = Mapping[str, Any]


@dataclass
class LoadedNetwork:
    """A network, with all that its source says about it."""

    module: nn.Module
    spec: InputSpec | None = None  # None if the source says nothing of preprocessing
    vocabulary: Vocabulary | None = None
    notes: list[str] = field(default_factory=list)
    headless: bool = False
    zero_shot: Callable[[Sequence[str]], nn.Module] | None = None
    has_weights: bool = False  # whether the checkpoint is loaded already
    training: TrainingRecord | None = None
    mismatch: str = ""  # how its own preprocessing differs from `spec`, after "its preprocessing"
    lost_preprocessing: bool = False  # it was saved without its image processor


@contextmanager
def weights_only() -> Iterator[None]:
    """Stop `torch.load` from unpickling code, whichever library calls it and with what options."""
    forcing = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    before = {
        name: os.environ.pop(name, None) for name in (forcing, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    }
    os.environ[forcing] = "1"
    try:
        yield
    finally:
        del os.environ[forcing]
        os.environ.update({name: value for name, value in before.items() if value is not None})


@contextmanager
def silenced(*loggers: str) -> Iterator[None]:
    """Silence warnings and these loggers, where one message of ours will name the fault."""
    levels = {logger: logger.level for logger in map(logging.getLogger, loggers)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def import_library(name: str, who_needs: str, packages: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        mend = f"Run: pip install {packages or name}"
        raise InputError(f"{who_needs} the {name} library. {mend}") from error


def from_builtin(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> LoadedNetwork:
    if name not in BUILTIN:
        raise InputError(f"There is no builtin:{name}. {choices(name, BUILTIN)}")
    module = _build_for_checkpoint(checkpoint, BUILTIN[name], arguments)
    return LoadedNetwork(
        module, notes=[] if checkpoint else ["Untrained: no --weights were given."]
    )


def from_timm(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> LoadedNetwork:
    import timm

    if ":" not in name and not timm.is_model(name):
        near = choices(name.split(".")[0], timm.list_models())
        raise InputError(f"timm has no model '{name}'. {near}")

    def build(**options: Any) -> Any:
        return timm.create_model(name, pretrained=checkpoint is None, **options)

    module: Any = _build_for_checkpoint(checkpoint, build, arguments)
    if headless := module.num_classes == 0:
        module.reset_classifier(2)
        if checkpoint and (classes := checkpoint.head_size(module)):
            module.reset_classifier(classes)
    else:
        _require_pretrained_head(f"timm:{name}", checkpoint, arguments)
    spec, mismatch = _timm_preprocessing(module, arguments)
    vocabulary = None
    if checkpoint is None and not headless:
        if names := module.pretrained_cfg.get("label_names"):
            vocabulary = Vocabulary(tuple(map(str, names)))
        elif subset := timm.data.infer_imagenet_subset(module):
            vocabulary = imagenet_vocabulary(module.num_classes, subset)
    headless = headless and checkpoint is None
    return LoadedNetwork(module, spec, vocabulary, headless=headless, mismatch=mismatch)


def _timm_preprocessing(module: nn.Module, arguments: Arguments) -> tuple[InputSpec, str]:
    import timm

    config = timm.data.resolve_model_data_config(module)
    size = parse_size(arguments.get("img_size", config["input_size"][1:]))
    grey, squash = len(config["mean"]) == 1, config["crop_mode"] == "squash"
    spec = InputSpec(
        size=size,
        crop=config["crop_pct"],
        squash=squash,
        interpolation=config["interpolation"],
        mean=parse_colour(config["mean"], "mean"),
        std=parse_colour(config["std"], "std"),
        channels="grey" if grey and config["input_size"][0] == 1 else "rgb",
        pad=config["crop_mode"] == "border",
        round_sides=size[0] != size[1] and not squash,
    )
    own = timm.data.create_transform(**{**config, "input_size": (3, *size)})
    mode = "L" if spec.channels == "grey" else "RGB"
    return match_transform(lambda picture: own(picture.convert(mode)), [spec])


def from_torchvision(
    name: str, checkpoint: Checkpoint | None, arguments: Arguments
) -> LoadedNetwork:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        raise InputError(f"torchvision has no classifier '{name}'. {choices(name, known)}")
    _require_pretrained_head(f"torchvision:{name}", checkpoint, arguments)
    options, notes = dict(arguments), []
    catalogue = models.get_model_weights(name)
    weights = catalogue[options.pop("weights", "DEFAULT")]
    if checkpoint and name in ("googlenet", "inception_v3"):
        options.setdefault("aux_logits", any("aux" in key.lower() for key in checkpoint.tensors))
        options.setdefault("init_weights", False)
        if "transform_input" not in options:
            options["transform_input"] = True
            notes.append(
                "transform_input is on, as after fine-tuning torchvision's weights. For a model "
                "trained from scratch, add --model-arg transform_input=false."
            )

    def build(**more: Any) -> Any:
        return models.get_model(name, weights=None if checkpoint else weights, **more)

    preset = weights.transforms()
    spec = InputSpec(
        size=parse_size(preset.crop_size),
        interpolation=preset.interpolation.value,
        mean=parse_colour(preset.mean, "mean"),
        std=parse_colour(preset.std, "std"),
    )
    spec, mismatch = match_transform(preset, [spec.scaling_to(preset.resize_size[0])])
    module = _build_for_checkpoint(checkpoint, build, options)
    if checkpoint and options.get("aux_logits"):
        _resize_auxiliary_heads(module, checkpoint)
    vocabulary = None if checkpoint else imagenet_vocabulary()
    return LoadedNetwork(module, spec, vocabulary, notes, mismatch=mismatch)


def _resize_auxiliary_heads(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Give auxiliary heads their saved sizes, since fine-tuning often replaces only the main."""
    saved = checkpoint.renamed_for(module.state_dict())
    for path, layer in list(module.named_modules()):
        if "aux" in path.lower() and isinstance(layer, nn.Linear) and f"{path}.weight" in saved:
            module.set_submodule(path, nn.Linear(layer.in_features, len(saved[f"{path}.weight"])))


def from_file(
    path: Path, function: str, checkpoint: Checkpoint | None, arguments: Arguments
) -> LoadedNetwork:
    if not path.is_file():
        raise InputError(f"{path} does not exist. MODEL is written FILE.py:FUNCTION.")
    name = f"cuecheck_model_{fingerprint(str(path.resolve()))[:12]}"
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None
    script = sys.modules[name] = importlib.util.module_from_spec(found)
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)  # as for a script, so that it finds the files beside it
    # Not by its loader, whose bytecode misses an edit that keeps the length within one second.
    exec(compile(path.read_bytes(), path.absolute(), "exec", dont_inherit=True), vars(script))
    if not callable(build := getattr(script, function, None)):
        own = [n for n, v in vars(script).items() if getattr(v, "__module__", None) == name]
        raise InputError(f"{path} has no function '{function}'. {choices(function, own)}")
    module = build(**arguments)
    if not callable(module) or isinstance(module, type):
        raise InputError(
            f"{path}:{function} returned a {type(module).__name__}. Make it return an nn.Module."
        )
    return LoadedNetwork(module if isinstance(module, nn.Module) else WrappedFunction(module))


def _require_pretrained_head(source: str, checkpoint: Checkpoint | None, args: Arguments) -> None:
    if checkpoint is None and "num_classes" in args:
        raise InputError(f"{source} with num_classes would have a random head. Add --weights.")


def _build_for_checkpoint(
    checkpoint: Checkpoint | None, build: Callable[..., nn.Module], arguments: Arguments
) -> nn.Module:
    module = build(**arguments)
    classes = checkpoint.head_size(module) if checkpoint else None
    if classes is not None:
        module = build(**{"num_classes": classes, **arguments})
    if checkpoint:
        _take_grey_stem(module, checkpoint)
    return module


def _take_grey_stem(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Narrow the first convolution to one channel, if the checkpoint's has only one."""
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            saved = checkpoint.renamed_for(module.state_dict()).get(f"{path}.weight")
            if saved is not None and saved.shape == layer.weight[:, :1].shape and layer.groups == 1:
                layer.in_channels, layer.weight = 1, nn.Parameter(torch.empty(saved.shape))
            return


def loading_error(source: str, error: BaseException) -> InputError:
    if isinstance(error, pickle.UnpicklingError) and ".py:" not in source:
        return InputError(
            f"{source} has weights that are damaged or hold pickled objects, and loading those "
            "can run code. Download them again, or convert them to safetensors."
        )
    if ".py:" in source:
        mend = "Check that the function runs on its own; --model-arg passes it arguments."
    else:
        mend = "Check the name, any --model-arg and the network, or give local --weights."
    return InputError(f"{source} could not be loaded ({brief(error)}). {mend}")

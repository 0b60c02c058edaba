"""Image classifiers from the transformers library."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cuecheck.core.errors import InputError, listing
from cuecheck.core.spec import INTERPOLATIONS, InputSpec
from cuecheck.models.adapters import HEAD, Adapter
from cuecheck.models.checkpoints import Checkpoint
from cuecheck.models.labels import Vocabulary, imagenet_vocabulary
from cuecheck.models.preprocessing import matched, with_colours_of
from cuecheck.models.sources import Arguments, Built, hushed


def from_transformers(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> Built:
    transformers = library(f"hf:{name}")
    kind, places, notes = transformers.AutoModelForImageClassification, [name], []
    if transformers.utils.find_adapter_config_file(name):
        options = dict(arguments)
        adapter = Adapter(name, options.pop("base", None))
        module, missing = _adapted(kind, adapter, options)
        places.append(adapter.base)
        notes.append(f"The adapter is merged into {adapter.base}.")
    else:
        module, missing = pretrained(kind, name, arguments)
    headless = bool(missing) and checkpoint is None
    if headless and not all(HEAD.match(key) for key in missing):
        raise InputError(
            f"hf:{name} has no trained weights for {listing(missing, 3)}, so its "
            "predictions would be random. Name a model fine-tuned for classification."
        )
    vocabulary = None if headless else _vocabulary(module.config)
    built = Built(module, None, vocabulary, notes, headless=headless)
    return with_preprocessing(built, places, getattr(module.config, "num_channels", 3) == 1)


def _adapted(kind: Any, adapter: Adapter, arguments: Arguments) -> tuple[Any, list[str]]:
    """An adapter often brings a head for other classes, and its folder may name them."""
    configs = library(f"hf:{adapter.name}").PretrainedConfig
    options = dict(arguments)
    with suppress(OSError):
        if names := configs.get_config_dict(adapter.name)[0].get("id2label"):
            options.setdefault("id2label", {int(index): name for index, name in names.items()})
    before = configs.get_config_dict(adapter.base)[0].get("id2label") or ()
    if "id2label" not in options and adapter.outputs not in (None, len(before)):
        options.setdefault("num_labels", adapter.outputs)
    options["ignore_mismatched_sizes"] = True
    module, missing = pretrained(kind, adapter.base, options)
    return adapter.merged_into(module), [key for key in missing if key not in adapter.weights]


def library(source: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"{source} needs the transformers library. Run: pip install transformers"
        ) from error
    return transformers


def pretrained(kind: Any, name: str, arguments: Arguments) -> tuple[Any, list[str]]:
    """The module, and the keys that its files have no weights for."""
    # --precision decides the type, and a config must not name an attention kernel to fetch.
    defaults = {"dtype": torch.float32, "attn_implementation": None}
    with hushed("transformers"):
        module, loading = kind.from_pretrained(
            name,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
            **{**defaults, **arguments},
        )
    missing = [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]
    return module, sorted([*missing, *(key for key, *_ in loading["mismatched_keys"])])


def with_preprocessing(built: Built, places: list[str], grey: bool = False) -> Built:
    """That of the first of `places` that has an image processor."""
    for name in places:
        try:
            processors = library(name).AutoImageProcessor
            processor = processors.from_pretrained(name, trust_remote_code=False)
        except OSError:  # a folder saved without its processor
            continue
        spec, mismatch = _spec(name, processor, grey)
        return replace(built, spec=spec, mismatch=mismatch)
    return replace(built, lost_preprocessing=True)


def _vocabulary(config: Any) -> Vocabulary | None:
    if not config.id2label:
        return None
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    if names[0] == "LABEL_0" or len(names) == 1:  # the library's placeholders
        return None
    if len(names) in (1000, 1001):
        imagenet = imagenet_vocabulary(len(names))
        same = sum(name in known for name, known in zip(names, imagenet.aliases, strict=True))
        if same > 900:
            pairs = zip(imagenet.aliases, names, strict=True)
            return Vocabulary(imagenet.names, tuple((*known, name) for known, name in pairs))
    return Vocabulary(names)


def _spec(name: str, processor: Any, grey: bool) -> tuple[InputSpec, str]:
    """Each processor reads its settings in its own way, so what it does is measured."""
    if hasattr(processor, "data_config"):
        raise InputError(f"hf:{name} is a timm model. Load it as timm:hf-hub:{name}.")

    def own(picture: Image.Image) -> Tensor:
        given = picture.convert("L") if grey else picture
        pixels: Tensor = processor(given, return_tensors="pt")["pixel_values"][0]
        return pixels

    shape = own(Image.new("RGB", (224, 224))).shape
    if len(shape) != 3:
        raise InputError(
            f"The processor of {name} gives {tuple(shape)}, not a picture. Wrap both in a function "
            "from pixels to scores, and name that as FILE.py:FUNCTION."
        )
    plain = with_colours_of(own, InputSpec((shape[1], shape[2])))
    return matched(own, _framings(plain, processor.to_dict()))


def _framings(plain: InputSpec, settings: Mapping[str, Any]) -> Iterator[InputSpec]:
    """All that the settings might mean, likeliest first."""
    size, short = dict(settings.get("size") or {}), min(plain.shape)
    stated = [*size.values(), settings.get("resize_short"), short]
    sides = [side for side in stated if isinstance(side, int)]
    sides += [int(side / (settings.get("crop_pct") or 0.875)) for side in sides]
    own = Image.Resampling(int(settings.get("resample", 2))).name.lower()
    stretching = not size.get("shortest_edge")
    for interpolation, round_sides, round_offsets, squash, side in itertools.product(
        sorted(INTERPOLATIONS, key=lambda name: name != own),
        (False, True),
        (False, True),
        (stretching, not stretching),
        dict.fromkeys(side for side in sides if short / 4 <= side <= short * 9),
    ):
        spec = replace(plain.scaling_to(side, squash), interpolation=interpolation)
        if squash and (side - short) % 2 == 0 and plain.shape[0] == plain.shape[1]:
            yield spec  # nothing is rounded, so that readers of version 1 can still use it
        else:
            yield replace(spec, round_sides=round_sides, round_offsets=round_offsets)

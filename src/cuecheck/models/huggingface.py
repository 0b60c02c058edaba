"""Image classifiers from the transformers library."""

import re
from typing import Any

import torch
from PIL import Image

from cuecheck.core.errors import InputError, listing
from cuecheck.core.spec import InputSpec, parse_colour
from cuecheck.models.checkpoints import Checkpoint
from cuecheck.models.labels import Vocabulary, imagenet_vocabulary
from cuecheck.models.sources import Arguments, Built, hushed


def from_transformers(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> Built:
    kind = library(f"hf:{name}").AutoModelForImageClassification
    module, missing = pretrained(kind, name, arguments)
    headless = bool(missing) and checkpoint is None
    if headless and not all(re.match(r"(\w+_)?classifier\.", key) for key in missing):
        raise InputError(
            f"hf:{name} has no trained weights for {listing(missing, 3)}, so its "
            "predictions would be random. Name a model fine-tuned for classification."
        )
    vocabulary = None if headless else _vocabulary(module.config)
    return Built(module, preprocessing(name), vocabulary, headless=headless)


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
    return module, sorted(missing)


def preprocessing(name: str) -> InputSpec | None:
    try:
        processor = library(name).AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:  # a folder saved without its processor
        return None
    return _spec(name, processor)


def _vocabulary(config: Any) -> Vocabulary | None:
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


def _spec(name: str, processor: Any) -> InputSpec:
    if hasattr(processor, "data_config"):
        raise InputError(f"hf:{name} is a timm model. Load it as timm:hf-hub:{name}.")
    settings = processor.to_dict()
    size, box = dict(settings["size"]), dict(settings.get("crop_size") or {})
    squash = not size.get("shortest_edge")
    shape = (size["height"], size["width"]) if squash else (size["shortest_edge"],) * 2
    crop = 1.0
    if box and settings.get("do_center_crop"):
        crop, shape = min(box["height"] / shape[0], 1.0), (box["height"], box["width"])
    if settings.get("crop_pct"):
        # ConvNeXt's processor, which ResNets share, stops cropping at 384 px.
        crop, squash = (settings["crop_pct"], False) if shape[0] < 384 else (1.0, True)

    # Rescaling and normalising are affine, so black and white reveal them whatever the flags.
    black, white = (
        processor(Image.new("RGB", shape, colour), return_tensors="pt")["pixel_values"][0]
        .double()[:, shape[0] // 2, shape[1] // 2]
        .numpy()
        for colour in ("black", "white")
    )
    std = 1 / (white - black)
    return InputSpec(
        size=shape,
        crop=crop,
        squash=squash,
        interpolation=Image.Resampling(int(settings.get("resample", 2))).name.lower(),
        mean=parse_colour((-black * std).round(6).tolist(), "image_mean"),
        std=parse_colour(std.round(6).tolist(), "image_std"),
    )

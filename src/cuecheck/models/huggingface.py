"""Models from the transformers library: classifiers, their PEFT adapters, and zero-shot CLIP."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.core.spec import INTERPOLATIONS, InputSpec
from cuecheck.models.checkpoints import Checkpoint
from cuecheck.models.labels import WNID, Vocabulary, imagenet_vocabulary
from cuecheck.models.preprocessing import match_transform, with_normalisation_of
from cuecheck.models.sources import Arguments, LoadedNetwork, import_library, silenced

_HEAD_KEY = re.compile(r"(\w+_)?classifier\.")
# PEFT saves some biases twice, and a classifier may have no use for its backbone's pooler.
_SPARE_KEY = re.compile(r"\.(modules_to_save\.bias$|pooler\.)")
_PROMPT = "a photo of a {}."
_TEXTS_AT_ONCE = 256


class Adapter:
    """A PEFT adapter, such as LoRA, and the name of the model that it was trained on."""

    def __init__(self, name: str, base: str | None) -> None:
        self._peft = import_library("peft", f"hf:{name} is an adapter, which needs")
        self.name, self.config = name, self._peft.PeftConfig.from_pretrained(name)
        self.base = self._find_base(base or self.config.base_model_name_or_path)
        weights = self._peft.load_peft_weights(name, device="cpu")
        self.weights: dict[str, Tensor] = {
            key.removeprefix("base_model.model."): tensor for key, tensor in weights.items()
        }

    @property
    def outputs(self) -> int | None:
        """The number of outputs of the head that was saved with the adapter, if one was."""
        heads = [key for key in self.weights if _HEAD_KEY.match(key) and "lora_" not in key]
        layers = sorted(key for key in heads if self.weights[key].ndim == 2)
        return len(self.weights[layers[-1]]) if layers else None

    def merge_into(self, module: Any) -> None:
        if getattr(self.config, "megatron_config", None):  # it names a module to import
            self.config.megatron_config = None
        try:
            with silenced("peft", "transformers"):
                adapted = self._peft.PeftModel(module, self.config)
                loading = adapted.load_adapter(self.name, "default", torch_device="cpu")
                adapted.merge_and_unload()  # in place
        except Exception as error:
            raise self._mismatch_error(brief(error)) from error
        # PEFT only warns of these, and the model would then be the base's or partly random.
        extra = [key for key in loading.unexpected_keys if not _SPARE_KEY.search(key)]
        if unmatched := [*loading.missing_keys, *extra]:
            raise self._mismatch_error(f"only one of them has {listing(unmatched, 2)}")

    def _mismatch_error(self, cause: str) -> InputError:
        return InputError(
            f"The adapter hf:{self.name} does not fit {self.base} ({cause}). "
            "Name the model that it was trained on with --model-arg base=NAME_OR_FOLDER."
        )

    def _find_base(self, base: str | None) -> str:
        """Find the base model, whose path often starts from a folder above the adapter's."""
        if not base:
            raise InputError(
                f"{Path(self.name, 'adapter_config.json')} does not name the model that it adapts. "
                "Add --model-arg base=NAME_OR_FOLDER."
            )
        starts = [Path(), *Path(self.name).absolute().parents] if Path(self.name).is_dir() else []
        found = (start / base for start in starts if (start / base / "config.json").is_file())
        return str(next(found, base))


def from_transformers(
    name: str, checkpoint: Checkpoint | None, arguments: Arguments
) -> LoadedNetwork:
    transformers = _transformers(f"hf:{name}")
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
    if headless and not all(_HEAD_KEY.match(key) for key in missing):
        raise InputError(
            f"hf:{name} has no trained weights for {listing(missing, 3)}, so its "
            "predictions would be random. Name a model fine-tuned for classification."
        )
    vocabulary = None if headless else _vocabulary(module.config)
    built = LoadedNetwork(module, None, vocabulary, notes, headless=headless)
    return with_preprocessing(built, places, getattr(module.config, "num_channels", 3) == 1)


def _adapted(kind: Any, adapter: Adapter, arguments: Arguments) -> tuple[Any, list[str]]:
    """Load the adapter's base model, with a head for the adapter's classes, and merge the two."""
    configs = _transformers(f"hf:{adapter.name}").PretrainedConfig
    options = dict(arguments)
    with suppress(OSError):
        if names := configs.get_config_dict(adapter.name)[0].get("id2label"):
            options.setdefault("id2label", {int(index): name for index, name in names.items()})
    before = configs.get_config_dict(adapter.base)[0].get("id2label") or ()
    if "id2label" not in options and adapter.outputs not in (None, len(before)):
        options.setdefault("num_labels", adapter.outputs)
    options["ignore_mismatched_sizes"] = True
    module, missing = pretrained(kind, adapter.base, options)
    if any(key.partition(".")[0] in module._modules for key in adapter.weights):
        adapter.merge_into(module)
    else:  # it was trained on the bare backbone, so the base's head no longer fits
        adapter.merge_into(module.base_model)
        missing += filter(_HEAD_KEY.match, module.state_dict())
    return module.requires_grad_(True).eval(), [k for k in missing if k not in adapter.weights]


def _transformers(source: str) -> Any:
    return import_library("transformers", f"{source} needs")


def pretrained(kind: Any, name: str, arguments: Arguments) -> tuple[Any, list[str]]:
    """Load a model, and return it with the keys that its files have no weights for."""
    # --precision decides the type, and a config must not name an attention kernel to fetch.
    defaults = {"dtype": torch.float32, "attn_implementation": None}
    with silenced("transformers"):
        module, loading = kind.from_pretrained(
            name,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
            **{**defaults, **arguments},
        )
    missing = [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]
    return module, sorted([*missing, *(key for key, *_ in loading["mismatched_keys"])])


def with_preprocessing(
    built: LoadedNetwork, places: list[str], grey: bool = False
) -> LoadedNetwork:
    """Add the preprocessing of the first of `places` that has an image processor."""
    for name in places:
        try:
            processors = _transformers(name).AutoImageProcessor
            processor = processors.from_pretrained(name, trust_remote_code=False)
        except OSError:  # a folder saved without its processor
            continue
        spec, mismatch = _processor_spec(name, processor, grey)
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


def _processor_spec(name: str, processor: Any, grey: bool) -> tuple[InputSpec, str]:
    """Match a spec to the processor's pixels, since each reads its settings in its own way."""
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
    plain = with_normalisation_of(own, InputSpec((shape[1], shape[2])))
    return match_transform(own, _framings(plain, processor.to_dict()))


def _framings(plain: InputSpec, settings: Mapping[str, Any]) -> Iterator[InputSpec]:
    """Every resize and crop that a processor's settings might mean, likeliest first."""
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


class ZeroShot(nn.Module):
    """CLIP's image encoder (Radford et al., 2021), with the prompts' embeddings as its head."""

    def __init__(self, clip: Any, rows: Tensor) -> None:
        super().__init__()
        self.vision_model, self.visual_projection = clip.vision_model, clip.visual_projection
        self.head = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
        self.head.weight = nn.Parameter(rows)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.vision_model(pixel_values=images, interpolate_pos_encoding=True).pooler_output
        logits: Tensor = self.head(functional.normalize(self.visual_projection(pooled), dim=1))
        return logits


@dataclass(frozen=True)
class ZeroShotBuilder:
    """Builds the zero-shot network, once the class names are known."""

    clip: Any
    tokenizer: Any
    prompts: tuple[str, ...]

    def __call__(self, names: Sequence[str]) -> nn.Module:
        words = _in_words(names)
        with torch.inference_mode(False), torch.no_grad():
            each = [self._embedded([p.replace("{}", w) for w in words]) for p in self.prompts]
            rows = functional.normalize(torch.stack(each).mean(0), dim=1)
            return ZeroShot(self.clip, rows * self.clip.logit_scale.exp()).eval()

    def _embedded(self, texts: list[str]) -> Tensor:
        longest, parts = self.clip.config.text_config.max_position_embeddings, []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            tokens = self.tokenizer(
                texts[start : start + _TEXTS_AT_ONCE],
                padding=True,
                truncation=True,
                max_length=longest,
                return_tensors="pt",
            )
            text = self.clip.text_model(tokens["input_ids"], tokens["attention_mask"])
            parts.append(self.clip.text_projection(text.pooler_output))
        return functional.normalize(torch.cat(parts), dim=1)


def from_clip(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> LoadedNetwork:
    options = dict(arguments)
    given = options.pop("prompt", _PROMPT)
    prompts = tuple(map(str, given)) if isinstance(given, list | tuple) else (str(given),)
    if not prompts or not all("{}" in prompt for prompt in prompts):
        raise InputError(f"The prompt {given!r} lacks {{}} for the class's name, as in '{_PROMPT}'")
    transformers = _transformers(f"clip:{name}")
    kind = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
    if kind != "clip":
        raise InputError(f"clip:{name} is a '{kind}' model, not CLIP. Try hf:{name}.")
    clip, missing = pretrained(transformers.CLIPModel, name, options)
    if checkpoint:
        checkpoint.load_into(clip, f"clip:{name}")
    elif missing:
        raise InputError(
            f"clip:{name} has no trained weights for {listing(missing, 3)}. "
            "Name a whole CLIP model, with its image and text encoders."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what a folder without one gives
        raise InputError(f"clip:{name} has no tokenizer. Save it there with save_pretrained.")
    built = LoadedNetwork(
        ZeroShot(clip.eval(), torch.eye(2, clip.config.projection_dim, dtype=clip.dtype)),
        notes=[f"Zero-shot, from the prompt {listing(prompts, 3)}"],
        zero_shot=ZeroShotBuilder(clip, tokenizer, prompts),
        has_weights=True,
    )
    return with_preprocessing(built, [name])


def _in_words(names: Sequence[str]) -> list[str]:
    known: dict[str, str] = {}
    if any(WNID.fullmatch(name) for name in names):
        imagenet = imagenet_vocabulary()
        known = {one[0]: name for one, name in zip(imagenet.aliases, imagenet.names, strict=True)}
    words = [known.get(name, name).replace("_", " ") for name in names]
    if codes := [word for word in words if re.fullmatch(r"n\d{8}|-?\d+(\.0+)?", word)]:
        raise InputError(
            f"A zero-shot model needs words for its classes, not {listing(codes, 4)}. "
            "List their names in order in a file, and pass it with --classes."
        )
    return words

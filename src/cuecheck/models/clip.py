"""CLIP (Radford et al., 2021) as a classifier of whichever classes are named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, listing
from cuecheck.models import huggingface
from cuecheck.models.checkpoints import Checkpoint
from cuecheck.models.labels import WNID, imagenet_vocabulary
from cuecheck.models.sources import Arguments, Built

_PROMPT = "a photo of a {}."
_TEXTS_AT_ONCE = 256


class ZeroShot(nn.Module):
    """The prompts' embeddings are the rows of a linear head, so remedies can train it."""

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
class Prompter:
    """Makes the network for some class names."""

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


def from_clip(name: str, checkpoint: Checkpoint | None, arguments: Arguments) -> Built:
    options = dict(arguments)
    given = options.pop("prompt", _PROMPT)
    prompts = tuple(map(str, given)) if isinstance(given, list | tuple) else (str(given),)
    if not prompts or not all("{}" in prompt for prompt in prompts):
        raise InputError(f"The prompt {given!r} lacks {{}} for the class's name, as in '{_PROMPT}'")
    transformers = huggingface.library(f"clip:{name}")
    kind = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
    if kind != "clip":
        raise InputError(f"clip:{name} is a '{kind}' model, not CLIP. Try hf:{name}.")
    clip, missing = huggingface.pretrained(transformers.CLIPModel, name, options)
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
    built = Built(
        ZeroShot(clip.eval(), torch.eye(2, clip.config.projection_dim, dtype=clip.dtype)),
        notes=[f"Zero-shot, from the prompt {listing(prompts, 3)}"],
        zero_shot=Prompter(clip, tokenizer, prompts),
        has_weights=True,
    )
    return huggingface.with_preprocessing(built, [name])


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

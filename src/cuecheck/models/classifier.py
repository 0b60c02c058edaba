"""Pixels in, logits out."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, listing
from cuecheck.core.need import Need
from cuecheck.core.spec import ColourLike, InputSpec, SizeLike, parse_colour, parse_size
from cuecheck.models.calling import class_scores, evaluating
from cuecheck.models.labels import Vocabulary, vocabulary_of
from cuecheck.models.sealed import Function, Sealed
from cuecheck.models.stages import find_stages
from cuecheck.models.traits import Traits, traits_of
from cuecheck.results.record import TrainingRecord

__all__ = ["Classifier", "Pooling", "class_scores", "evaluating", "override"]


@dataclass(frozen=True)
class Pooling:
    """Makes one output of each group: by its members' mean probability, or by the best of them."""

    members: tuple[tuple[int, ...], ...]
    by: Literal["mean", "max"]

    def __call__(self, logits: Tensor) -> Tensor:
        groups = [logits[:, list(group)] for group in self.members]
        if self.by == "max":
            return torch.stack([group.amax(1) for group in groups], 1)
        return torch.stack([group.logsumexp(1) - math.log(group.shape[1]) for group in groups], 1)


class Classifier(nn.Module):
    """Wraps a module or function so that [N, 3, H, W] pixels in [0, 1] give [N, classes] logits.

    `class_names` are in output order; without them, outputs follow the data's class names,
    sorted. `size` is a side or (height, width); without it, the images' own size is used.
    `mean` and `std` normalise inside, so leave them out if the module does that itself.
    `crop` is the central fraction kept at load, and 1 keeps the whole image.

    The module runs in eval mode and is never changed. Inputs are not clamped, since frequency
    filters overshoot [0, 1].
    """

    def __init__(
        self,
        module: nn.Module | Callable[[Tensor], Any],
        class_names: Sequence[str] | None = None,
        *,
        size: SizeLike | None = None,
        mean: ColourLike = 0.0,
        std: ColourLike = 1.0,
        crop: float = 1.0,
    ) -> None:
        super().__init__()
        if not callable(module) or isinstance(module, type):
            raise InputError(
                f"Classifier wraps an nn.Module or a function, not a {type(module).__name__}. "
                "Build the network, load its weights, and pass that."
            )
        self.module = module if isinstance(module, nn.Module) else Function(module)
        self.training = False
        self.source = str(getattr(module, "__name__", type(module).__name__))
        self.notes: tuple[str, ...] = ()
        self.vocabulary = None if class_names is None else vocabulary_of(class_names, "class_names")
        self.spec = override(InputSpec(), size=size, mean=mean, std=std, crop=crop)
        self.crop_is_stated = crop != 1  # by the user, as against a model's own config
        self.recipe: tuple[str, Mapping[str, Any]] | None = None  # the MODEL and its arguments
        self.remedied: TrainingRecord | None = None
        self.untrained = False
        self.headless = False  # its last layer only holds the place for one
        self.zero_shot: Callable[[Sequence[str]], nn.Module] | None = None  # awaits class names
        self.files: tuple[Path, ...] = ()  # that its weights were read from
        self._pooling: Pooling | None = None
        self._kept_outputs: list[int] | None = None
        self._full_vocabulary: Vocabulary | None = None
        self._traits: Traits | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        """Empty for a model that carries none."""
        return self.vocabulary.names if self.vocabulary else ()

    @property
    def outputs(self) -> int:
        if self._kept_outputs:
            return len(self._kept_outputs)
        return len(self._pooling.members) if self._pooling else self._inspected().outputs

    @property
    def module_outputs(self) -> Sequence[int]:
        """Each output's index in the module, which differs once a subset is kept."""
        return self._kept_outputs or range(self.outputs)

    @property
    def offers(self) -> frozenset[Need]:
        return self._inspected().offers

    def forward(self, images: Tensor) -> Tensor:
        self.require_head()
        traits = self._inspected(images)
        scores = self._scores(images)
        if traits.probabilities:
            tiny = torch.finfo(scores.dtype).tiny
            if scores.shape[1] == 1:
                scores = scores.clamp_min(tiny).log() - (1 - scores).clamp_min(tiny).log()
            else:
                scores = scores.clamp_min(tiny).log()
        if scores.shape[1] == 1:
            scores = functional.pad(scores, (1, 0))
        if self._pooling:
            scores = self._pooling(scores)
        return scores[:, self._kept_outputs] if self._kept_outputs else scores

    def require_head(self) -> None:
        if self.zero_shot:
            raise InputError(f"{self.source} needs class names. Give them with --classes.")
        if self.headless:
            raise InputError(
                f"{self.source} is a backbone with no trained head, so it predicts no classes. "
                "Fit one with: cuecheck mitigate MODEL TRAIN --test DATA --remedy erm"
            )

    def asked_about(self, names: Sequence[str]) -> Self:
        """A zero-shot model with these classes. Any other model, as it is."""
        if self.zero_shot is None:
            return self
        other = self.variant(module=self.zero_shot(names), spec=self.spec)
        other.zero_shot, other.vocabulary = None, vocabulary_of(names, "The data's classes")
        return other

    def variant(
        self,
        *,
        module: nn.Module | None = None,
        spec: InputSpec | None = None,
        outputs: Sequence[int] | None = None,
    ) -> Self:
        """A classifier that shares all but the given module, spec or subset of outputs."""
        other = copy.copy(self)
        other._modules = {"module": self.module if module is None else module}
        other.training = False
        if spec is not None:
            other.spec, other._traits = spec, None
        if outputs is not None:
            other._kept_outputs, other._full_vocabulary = list(outputs), self.vocabulary
            if names := self.class_names:
                other.vocabulary = vocabulary_of([names[index] for index in outputs], self.source)
        return other

    def unrestricted(self) -> Self:
        """With all its outputs again, after a subset was kept."""
        if not self._kept_outputs:
            return self
        other = self.variant()
        other._kept_outputs, other.vocabulary = None, self._full_vocabulary
        return other

    def pooled(self, names: Sequence[str], pooling: Pooling) -> Self:
        other = self.variant()
        other._pooling, other.vocabulary = pooling, Vocabulary(tuple(names))
        return other

    def fixed_input(self, shape: Sequence[int] | None = None) -> Tensor:
        """The same four pictures every time, from smooth to noisy, where the module is."""
        generator = torch.Generator().manual_seed(0)
        size = tuple(shape or self.spec.shape)
        pictures = [
            functional.interpolate(
                torch.rand(1, 3, side, side, generator=generator), size=size, mode="bilinear"
            )
            for side in (2, 5, 12, 28)
        ]
        held = next(self.module.parameters(), torch.empty(0))
        return torch.cat(pictures).to(held.device)

    def behaviour(self) -> Tensor:
        """Logits that tell apart models with the same weights, also outside [0, 1]."""
        images = self.fixed_input()
        with torch.no_grad():
            logits = [self(images)]
            with suppress(Exception):  # a model may refuse such pixels; a probe will then say so
                logits.append(self(3 * images - 1).nan_to_num(0, 0, 0))
        return torch.cat(logits).cpu()

    def stages(self) -> Sequence[nn.Module]:
        """For each resolution above 1×1, shallowest first, the part that gives its last map.

        Each is called once and returns [N, C, H, W]. A model with no such parts has no stages.
        """
        with torch.inference_mode(False), evaluating(self):
            return find_stages(self.module, self._scores, self.fixed_input())

    def _scores(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.spec.mean, self.spec.std])[..., None, None]
        inputs = (images - mean) / std
        held = next(self.module.parameters(), inputs)
        with evaluating(self.module, unless=self.training):
            output = self.module(inputs.to(held.dtype) if held.is_floating_point() else inputs)
        return class_scores(output, images.shape[0], self.source).float()

    def _inspected(self, like: Tensor | None = None) -> Traits:
        if self._traits is None:
            training, self.training = self.training, False
            try:
                with torch.inference_mode(False):
                    self._traits = self._inspect(None if like is None else like.shape[2:])
            finally:
                self.training = training
        return self._traits

    def _inspect(self, shape: Sequence[int] | None) -> Traits:
        sealed = isinstance(self.module, Sealed)
        traits = traits_of(self._scores, self.fixed_input(shape), self.source, sealed)
        names, renamed = self.class_names, self._kept_outputs or self._pooling
        if names and not renamed and len(names) != traits.outputs:
            raise InputError(
                f"{self.source} has {traits.outputs} outputs, but {len(names)} class names "
                f"were given ({listing(names, 4)}). Give one name for each output, "
                "with no title or total."
            )
        return traits


def override(
    spec: InputSpec,
    *,
    size: SizeLike | None = None,
    mean: ColourLike | None = None,
    std: ColourLike | None = None,
    crop: float | None = None,
) -> InputSpec:
    """`spec` with what the user stated."""
    return replace(
        spec,
        size=spec.size if size is None else parse_size(size),
        mean=spec.mean if mean is None else parse_colour(mean, "--mean"),
        std=spec.std if std is None else parse_colour(std, "--std"),
        crop=spec.crop if crop is None else float(crop),
        squash=spec.squash if crop is None else crop == 1,
    )

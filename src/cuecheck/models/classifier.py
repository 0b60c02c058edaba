"""`Classifier`, which wraps any model so that pixels go in and logits come out."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.core.python_terms import advising_python
from cuecheck.core.spec import ColourLike, InputSpec, SizeLike
from cuecheck.models.inspection import ModuleInfo, Squashing, find_stages, inspect_module, to_logits
from cuecheck.models.labels import Vocabulary, vocabulary_of
from cuecheck.models.outputs import (
    WrappedFunction,
    class_scores,
    evaluating,
    index_of_logits,
    score_candidates,
)
from cuecheck.models.preprocessing import network_input, override_spec
from cuecheck.plugins import Need
from cuecheck.results.record import TrainingRecord


@dataclass(frozen=True)
class Pooling:
    """Merges each group of outputs into one, by their mean probability or their largest logit."""

    members: tuple[tuple[int, ...], ...]
    by: Literal["mean", "max"]

    def __call__(self, logits: Tensor) -> Tensor:
        groups = [logits[:, list(group)] for group in self.members]
        if self.by == "max":
            return torch.stack([group.amax(1) for group in groups], 1)
        return torch.stack([group.logsumexp(1) - math.log(group.shape[1]) for group in groups], 1)


class Classifier(nn.Module):
    """Wraps a module or function so that [N, 3, H, W] pixels in [0, 1] give [N, classes] logits.

    The module runs in eval mode and is never changed. Inputs are not clamped, since frequency
    filters overshoot [0, 1].

    Args:
        module: Your network, or a function from a normalised batch to its scores.
        class_names: The names in output order. The default is the data's class names, sorted.
        size: The input's side, or its (height, width). The default is the images' own size.
        mean: What is subtracted from the pixels. Leave it out if the module normalises them.
        std: What the pixels are then divided by.
        crop: The central share of each image that is kept. 1 keeps the whole image.
        resize: In place of `crop`, the short side or the (height, width) to scale an image to,
            before its centre is taken.
        interpolation: `nearest`, `bilinear`, `bicubic` or `lanczos`.
        channels: What the module takes: `rgb`, `bgr` or `grey`. One that takes only grey is
            recognised when it first runs.
        keep_order: Lets an audit go on even if the answers plainly fit another order of classes.
    """

    @advising_python
    def __init__(
        self,
        module: nn.Module | Callable[[Tensor], Any],
        class_names: Sequence[str] | None = None,
        *,
        size: SizeLike | None = None,
        mean: ColourLike = 0.0,
        std: ColourLike = 1.0,
        crop: float | None = None,
        resize: SizeLike | None = None,
        interpolation: str | None = None,
        channels: str | None = None,
        keep_order: bool = False,
    ) -> None:
        super().__init__()
        if not callable(module) or isinstance(module, type):
            raise InputError(
                f"Classifier wraps an nn.Module or a function, not a {type(module).__name__}. "
                "Build the network, load its weights, and pass that."
            )
        self.module = module if isinstance(module, nn.Module) else WrappedFunction(module)
        self.training = False
        self.source = str(getattr(module, "__name__", type(module).__name__))
        self.notes: tuple[str, ...] = ()
        self.vocabulary = None if class_names is None else vocabulary_of(class_names, "class_names")
        self.spec = override_spec(
            InputSpec(), size, mean, std, crop, resize, interpolation, channels
        )
        # Stated means given by the user, and not read from a model's own config.
        self.crop_is_stated = crop not in (None, 1) or resize is not None
        self.channels_are_stated = channels is not None
        self.keep_order = keep_order
        self.logits_index: int | None = None  # where the logits are among several outputs
        self.recipe: tuple[str, Mapping[str, Any]] | None = None  # the MODEL and its arguments
        self.remedied: TrainingRecord | None = None
        self.untrained = False
        self.headless = False  # a backbone, whose last layer is a placeholder
        self.zero_shot: Callable[[Sequence[str]], nn.Module] | None = None  # awaits class names
        self.files: tuple[Path, ...] = ()  # the files that its weights were read from
        self._pooling: Pooling | None = None
        self._kept_outputs: list[int] | None = None
        self._full_vocabulary: Vocabulary | None = None
        self._info: ModuleInfo | None = None
        self.head_paths: dict[Hashable, str | None] = {}  # what `find_head` found, for all variants
        self._behaviours: dict[Hashable, Tensor] = {}  # shared by the variants of one inspection
        self._planes = 3  # the number of channels that the module takes

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each output. It is empty if the model has no names."""
        return self.vocabulary.names if self.vocabulary else ()

    @property
    def outputs(self) -> int:
        """The number of logits that it gives for each image."""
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

    @property
    def grey(self) -> bool:
        """Whether the network is given no colour."""
        self._inspected()
        return self.spec.channels == "grey"

    @property
    def squashing(self) -> Squashing | None:
        """The softmax or sigmoid that the module ends in, which `forward` undoes."""
        return self._inspected().squashing

    def forward(self, images: Tensor) -> Tensor:
        self.require_head()
        self._inspected(images)
        return self.logits_from(self._scores(images))

    def logits_from(self, scores: Tensor) -> Tensor:
        """Turn the module's own [N, outputs] scores into this classifier's logits."""
        scores = to_logits(scores, self._inspected().squashing)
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

    def require_python(self, purpose: str) -> None:
        """Refuse TorchScript, which hides its layers from hooks and from the tracer."""
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules()):
            raise InputError(
                f"{self.source} is TorchScript, which can be audited but not {purpose}. Build "
                "the network in Python, and pass the scripted one's state_dict() with --weights."
            )

    def asked_about(self, names: Sequence[str]) -> Self:
        """Give a zero-shot model these classes. Any other model is returned as it is."""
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
        if module is not None or spec is not None:
            other._behaviours = {}
        if spec is not None:
            other.spec, other._info = spec, None
        if outputs is not None:
            other._kept_outputs, other._full_vocabulary = list(outputs), self.vocabulary
            if names := self.class_names:
                other.vocabulary = vocabulary_of([names[index] for index in outputs], self.source)
        return other

    def wrapping(self) -> Hashable:
        """All that settles its logits, apart from its module."""
        info, kept = self._inspected(), tuple(self._kept_outputs or ())
        return self.spec, info, kept, self._pooling, self.logits_index, self._planes

    def unrestricted(self) -> Self:
        """This classifier with all its outputs, if a subset of them was kept."""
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
        """Four synthetic images, smooth to noisy and always the same, on the model's device."""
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

    def network_input(self, images: Tensor) -> Tensor:
        """What the module is given for these pixels."""
        self._inspected(images)
        return network_input(images, self.spec, self._planes)

    def behaviour(self) -> Tensor:
        """The logits for fixed images, which tell apart models that have the same weights."""
        if (key := self.wrapping()) not in self._behaviours:
            images = self.fixed_input()
            with torch.no_grad():
                logits = [self(images)]
                with suppress(Exception):  # a model may refuse such pixels; a probe will say so
                    logits.append(self(3 * images - 1).nan_to_num(0, 0, 0))
            self._behaviours[key] = torch.cat(logits).cpu()
        return self._behaviours[key]

    def stages(self) -> Sequence[nn.Module]:
        """For each resolution above 1×1, shallowest first, the part that gives its last map.

        Each is called once and returns [N, C, H, W]. A model with no such parts has no stages.
        """
        self._inspected()
        with torch.inference_mode(False), evaluating(self):
            return find_stages(self.module, self._scores, self.fixed_input())

    def _output(self, images: Tensor) -> object:
        inputs = network_input(images, self.spec, self._planes)
        held = next(self.module.parameters(), inputs)
        with evaluating(self.module, unless=self.training):
            return self.module(inputs.to(held.dtype) if held.is_floating_point() else inputs)

    def _scores(self, images: Tensor) -> Tensor:
        output = self._output(images)
        return class_scores(output, images.shape[0], self.source, self.logits_index).float()

    def _inspected(self, like: Tensor | None = None) -> ModuleInfo:
        if self._info is None:
            training, self.training = self.training, False
            try:
                with torch.inference_mode(False):
                    self._info = self._inspect(None if like is None else like.shape[2:])
            finally:
                self.training = training
        return self._info

    def _inspect(self, shape: Sequence[int] | None) -> ModuleInfo:
        images = self.fixed_input(shape)
        self._choose_channels(images)
        raw = getattr(self.module, "raw_outputs", False)
        try:
            info = inspect_module(self._scores, images, self.source, raw is True)
        except InputError:
            raise
        except Exception as error:
            raise self._failure(images, error) from error
        names, renamed = self.class_names, self._kept_outputs or self._pooling
        if names and not renamed and len(names) != info.outputs:
            raise InputError(
                f"{self.source} has {info.outputs} outputs, but {len(names)} class names "
                f"were given ({listing(names, 4)}). Give one name for each output, "
                "with no title or total."
            )
        return info

    def _choose_channels(self, images: Tensor) -> None:
        """Find the channels that the module runs on: colour, one grey plane, or grey in three."""
        given, errors = self.spec, []
        ways = [(given.channels, 3)]
        even = len(set(given.mean)) == len(set(given.std)) == 1
        if given.channels == "grey":
            ways.insert(0 if even else 1, ("grey", 1))
        elif given.channels == "rgb" and not self.channels_are_stated:
            ways.append(("grey", 1))
        for channels, self._planes in ways:
            self.spec = replace(given, channels=channels)
            try:
                self._find_scores(images)
            except Exception as error:
                errors.append(error)
                continue
            if self._planes == 1 and not even:
                raise InputError(
                    f"{self.source} takes one grey channel, but has a mean or std for three. "
                    "Give the one --mean and the one --std that it was trained with."
                )
            return
        self.spec = given
        told = [error for error in errors if isinstance(error, InputError)]
        raise told[-1] if told else self._failure(images, errors[0]) from errors[0]

    def _find_scores(self, images: Tensor) -> None:
        with torch.no_grad():
            output = self._output(images)
        found = score_candidates(output, len(images))
        if len(found) > 1 and self.logits_index is None:
            with torch.enable_grad(), suppress(Exception):  # some models cannot be differentiated
                found = score_candidates(self._output(images.clone().requires_grad_()), len(images))
            self.logits_index = index_of_logits(found, len(self.class_names))
        class_scores(output, len(images), self.source, self.logits_index)

    def _failure(self, images: Tensor, error: Exception) -> InputError:
        kind = "grey" if self.spec.channels == "grey" else self.spec.channels.upper()
        return InputError(
            f"{self.source} fails on {kind} images of {images.shape[2]}x{images.shape[3]} "
            f"({brief(error)}). Give its input size with --size, and check --channels."
        )

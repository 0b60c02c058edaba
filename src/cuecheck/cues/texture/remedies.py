"""The remedies `stylize` and `edge-deformation`, and the repair that uses the former's edit.

The latter is SDbOA (He et al., 2023). docs/edge-deformation.md lists where it departs from that.
"""

import dataclasses
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.hashing import derive_seed
from cuecheck.cues.texture.edge_generator import (
    Deformation,
    EdgeExtractor,
    EdgeGan,
    gan_schedule,
    generator_batch,
    sample_rows,
)
from cuecheck.cues.texture.pipeline import RepaintedFeed, Repainter, behind
from cuecheck.cues.texture.styles import styles_from
from cuecheck.cues.texture.transfer import OutsideStyles, Stylise, StylisedCopies
from cuecheck.data.splitting import Index
from cuecheck.edits.base import seeds_from
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.saved import why_untraceable
from cuecheck.plugins import Need, register
from cuecheck.results.record import AuditRecord
from cuecheck.stats.intervals import Estimate
from cuecheck.training.adversarial import Epsilon, perturbed
from cuecheck.training.augmentation import (
    Augmentation,
    AugmentingRemedy,
    SelfDistillation,
    fit_distilled,
    refuse_allowed,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.feeds import Feed
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.repair import Repair
from cuecheck.training.schedule import LAYERS, AdamSchedule

_EVEN_BIAS = 0.5
_FEW_IMAGES = 10  # a class; a head that is fitted to fewer labels learns them by heart
_WEAKEST = 0.7  # a frozen network sees little of the object through a style at full strength
_LEAST_PLAIN = 0.01

_RATE = 1e-4

_SMALLEST_CELL = 3  # pixels
_ATTACKS = "attacks"


@dataclass(frozen=True)
class Stylising(OutsideStyles):
    """The settings of `stylize` that `lle` and `auto` share."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images stylised: 1 for all, 0.5 to mix.")
    ] = 0.85


def texture(model: Classifier, context: Context, style: Stylising | None = None) -> Augmentation:
    """Makes the edit that stylises training images, by default with the settings of `stylize`."""
    chosen: Stylising = style or context.probes.get("stylize") or Stylising()
    train, spec, run = context.train, model.spec, context.run

    def copies() -> StylisedCopies:
        styles = styles_from(chosen.styles, spec.shape, "training", context.digests, run)
        return StylisedCopies(
            train, spec, chosen.transfer("stylize", train, spec, run), styles, run
        )

    edit = Stylise(context.once(("texture", chosen), copies), context.schedule.copies)
    # It goes first, since it would undo any edit before it.
    return Augmentation("texture", edit, chosen.chance, order=-30, style_method=chosen.method)


@register("stylize", revision=2)
@dataclass(frozen=True)
class Stylize(Stylising, AugmentingRemedy):
    """Gives each image a texture from outside the task, so that only its shape tells the class."""

    target: Annotated[
        Literal["labels", "model"] | None,
        Field(
            description="model: learn the starting model's answers on the plain images. It is the "
            f"default for a trained head with under {_FEW_IMAGES} images a class."
        ),
    ] = None
    restraint: Annotated[
        float, Field(ge=0, description="For target=model: the penalty on changing the head.")
    ] = 0.3
    gain: Annotated[
        float, Field(gt=0, description="For target=model: how far stylised images' logits spread.")
    ] = 2.0

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        if self.target == "model" and not context.knows_task:
            raise InputError(
                f"stylize.target=model needs a model that knows these classes, and {model.source} "
                "is untrained or has a new head. Leave the setting out."
            )
        return [texture(model, context, self)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        few = len(context.train) < _FEW_IMAGES * len(np.unique(context.train.table["label"]))
        suited = few and context.knows_task and context.schedule.layers == "head"
        if self.target == "labels" or not (self.target or suited):
            return super().apply(model, context, run)
        (augmentation,) = self.augmentations(model, context)
        assert isinstance(augmentation.edit, Stylise)
        weight = self.chance / max(1 - self.chance, _LEAST_PLAIN)
        edit = replace(augmentation.edit, weakest=_WEAKEST)
        objective = SelfDistillation(edit, weight, self.restraint, self.gain)
        return fit_distilled(model, objective, context, training_images([augmentation], context))


class TextureRepair(Repair):
    """Acts on validation images that set shape against texture, if there are any."""

    probe = "cue-conflict"
    shares_settings = "stylize", Stylising

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return texture(model, context)

    def targets(self, context: Context) -> list[str]:
        return ["texture"]

    def usual_targets(self, context: Context) -> list[str]:
        return []  # stylising is slow, and costs accuracy

    def is_audited(self, probes: Collection[str], given: Collection[str], labels: bool) -> bool:
        return self.probe not in given  # stimuli that the user names are the test's

    def faults(self, audit: AuditRecord) -> list[str]:
        bias = self._measured(audit, "shape_bias")
        return ["texture"] if bias and (bias.high or 1) < _EVEN_BIAS else []

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return [rate.value or 0.0] if (rate := self._measured(audit, "shape_rate")) else []

    def _measured(self, audit: AuditRecord, measure: str) -> Estimate | None:
        allowed = {"texture", self.probe} & {*audit.plan.allowed}
        return None if allowed else audit.results[self.probe].estimates.get(measure)


@dataclass(frozen=True)
class BatchSettings:
    """How each batch is deformed and attacked before the classifier sees it."""

    deformation: Deformation
    real: float  # the share of each batch that is not deformed
    pgd_steps: int
    epsilon: float
    pipeline: bool = False  # whether the finished model repaints its images too


class Deforming(Objective, ABC):
    """Trains on images generated from deformed edges or, with no GAN, on deformed images."""

    def __init__(self, gan: EdgeGan | None, settings: BatchSettings) -> None:
        super().__init__()
        self.gan, self.settings = gan, settings
        self.repainter = (
            Repainter(gan.extractor, gan.generator) if gan and settings.pipeline else None
        )

    def start(self, student: TrainableModel) -> None:
        if self.repainter:  # only the student's weights are cached, from the step that is chosen
            student.add_module("repainter", self.repainter)

    def validation_feed(self, feed: Feed) -> Feed:
        return RepaintedFeed(feed, self.repainter) if self.repainter else feed

    @abstractmethod
    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        """Returns the classifier's inputs for these images, and the generator's own losses."""

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        settings, real = self.settings, int(self.settings.real * len(step.rows))
        drawn, losses = self.drawn(step, step.rows[real:])
        inputs = torch.cat([self._undeformed(step, real), drawn]) if real else drawn
        labels, attack = step.labels, (settings.epsilon, settings.pgd_steps)
        if settings.pgd_steps and self.repainter:  # an attacker reaches only the pixels before it
            whole = TrainableModel(nn.Sequential(self.repainter, student.body), student.head)
            attacked = self.repainter(perturbed(whole, step.batch.images, labels, *attack))
            inputs, labels = torch.cat([inputs, step.encoded(attacked)]), labels.repeat(2)
        elif settings.pgd_steps:
            attacked = perturbed(student, inputs, labels, *attack)
            inputs = inputs + (attacked - inputs).detach()  # gradients still reach the generator
        return functional.cross_entropy(student(inputs), labels) + losses

    @torch.no_grad()
    def _undeformed(self, step: Step, count: int) -> Tensor:
        if self.repainter is None:
            return step.inputs()[:count]
        return step.encoded(self.repainter(step.batch.images[:count]))


class Online(Deforming):
    """New deformations at every step, from a generator that goes on learning."""

    def __init__(
        self, gan: EdgeGan | None, settings: BatchSettings, edge_weight: float, steps: int
    ) -> None:
        super().__init__(gan, settings)
        self.edge_weight, self.steps = edge_weight, steps

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return [(self.gan, gan_schedule(_RATE, self.steps))] if self.gan else []

    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        images, seeds = step.batch.images[-len(rows) :], seeds_from(np.arange(len(rows)), step.seed)
        gan, deformation = self.gan, self.settings.deformation
        if gan is None:
            return step.encoded(deformation(images, seeds)), 0.0
        given = deformation.of_input(gan.extractor(images), seeds)
        count = generator_batch(len(step.rows))
        trained_on = given.select(slice(count))
        generated = gan.generate(trained_on)
        edges = functional.l1_loss(gan.extractor.soft_edges(generated), trained_on.edges)
        losses = gan.shared_loss(trained_on, generated)[0] + self.edge_weight * edges
        if count < len(rows):
            with torch.no_grad():
                rest = gan.generate(given.select(slice(count, None)))
            generated = torch.cat([generated, rest])
        return step.encoded(generated), losses

    def verify(self, step: Step) -> None:
        if self.gan:
            self.gan.verify(step)


class Offline(Deforming):
    """`copies` fixed deformations of each image. Each is drawn when first needed, into `file`."""

    def __init__(
        self, gan: EdgeGan | None, settings: BatchSettings, copies: int, seed: int, file: IO[bytes]
    ) -> None:
        super().__init__(gan and gan.requires_grad_(False), settings)
        self.copies, self.seed, self.file = copies, seed, file
        self.places: dict[int, int] = {}  # in the file, by the copy's number
        self.shape: tuple[int, ...] = ()

    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        numbers = rows * self.copies + step.draws("copy").integers(self.copies, size=len(rows))
        if new := sorted(set(numbers.tolist()) - self.places.keys()):
            self._store(new, self._draw(step, np.array(new)).half().cpu().numpy())
        stored = np.empty((len(rows), *self.shape), np.float16)
        for row, number in enumerate(numbers.tolist()):
            self.file.seek(self.places[number])
            stored[row].flat = np.frombuffer(self.file.read(stored[row].nbytes), np.float16)
        return torch.from_numpy(stored).to(step.feed.device, torch.float32), 0.0

    def _draw(self, step: Step, numbers: Index) -> Tensor:
        """Draws the numbered copies, as pixels or, if only a head is trained, as features."""
        images = step.feed.pixels(numbers // self.copies).images
        seeds, deformation = seeds_from(numbers, self.seed), self.settings.deformation
        if self.gan is None:
            return step.encoded(deformation(images, seeds))
        given = deformation.of_input(self.gan.extractor(images), seeds)
        return step.encoded(self.gan.generate(given))

    def _store(self, numbers: Sequence[int], inputs: np.ndarray) -> None:
        self.shape = inputs.shape[1:]
        end = len(self.places) * inputs[0].nbytes
        self.places |= {number: end + row * inputs[0].nbytes for row, number in enumerate(numbers)}
        try:
            self.file.seek(end)
            self.file.write(inputs.tobytes())
            self.file.flush()
        except OSError as error:
            raise TrainingError(
                f"The deformed images cannot be stored ({error.strerror}). Set TMPDIR to a folder "
                "with room, or lower edge-deformation.copies."
            ) from error


@register("edge-deformation", revision=3)
@dataclass(frozen=True)
class EdgeDeformation:
    """Trains on images that a generator repaints from their bent edges and blurred colours.

    The edges and the generator stay in the saved model, so its classifier never sees raw pixels.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()
    views: ClassVar[int] = 1

    pipeline: Annotated[
        bool,
        Field(description="false only augments the training images, and saves the classifier."),
    ] = field(default=True, kw_only=True)
    standardise: Annotated[
        bool,
        Field(description="For pipeline: first remove each image's mean colour and contrast."),
    ] = field(default=True, kw_only=True)
    mode: Annotated[
        Literal["online", "offline"],
        Field(description="online draws anew at each step, and goes on training the generator."),
    ] = "online"
    copies: Annotated[
        int, Field(ge=1, le=1000, description="For offline: fixed deformations of each image.")
    ] = 4
    strength: Annotated[
        float,
        Field(ge=0, le=0.5, description="Lambda: how far the grid's corners move, in half sides."),
    ] = 0.05
    grid: Annotated[int, Field(ge=1, le=16, description="Cells along each side.")] = 4
    real: Annotated[
        float, Field(ge=0, lt=1, description="The share of each batch that is not deformed.")
    ] = 0.25
    edges: Annotated[
        Literal["both", "canny"], Field(description="both adds self-information to Robust Canny.")
    ] = "both"
    floor: Annotated[
        float, Field(ge=0, le=4, description="Robust Canny ignores gradients up to this.")
    ] = 0.3
    generator: Annotated[
        Literal["two-branch", "pix2pix", "none"],
        Field(description="pix2pix has no texture branch; none deforms the image itself."),
    ] = "two-branch"
    width: Annotated[
        int, Field(ge=2, le=256, description="Channels of the first layers. Full size is 64.")
    ] = 8
    generator_steps: Annotated[
        int | None, Field(ge=1, description="Of stage 1. Default: as many as the classifier's.")
    ] = None
    pixel_weight: Annotated[
        float,
        Field(
            ge=0,
            allow_inf_nan=False,
            description="Of the L1 loss that keeps the generator from inventing texture.",
        ),
    ] = 1000.0
    edge_weight: Annotated[
        float,
        Field(ge=0, allow_inf_nan=False, description="Of the edge loss, in online's stage 2."),
    ] = 10.0
    pgd_steps: Annotated[
        int, Field(ge=0, description="Above 0, adds adversarial training with so many steps.")
    ] = 0
    epsilon: Epsilon = 8 / 255

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for cue in self._cues():
            refuse_allowed(cue, context)
        height, width = model.spec.shape
        if min(height, width) < _SMALLEST_CELL * self.grid:
            raise InputError(
                f"Images of {height}x{width} are too small to deform on a grid of {self.grid}. Use "
                f"a --size of {_SMALLEST_CELL * self.grid} or more, or lower edge-deformation.grid."
            )
        if self.pgd_steps and (layers := context.schedule.layers) != "all":
            raise UnmetNeedError(
                f"edge-deformation.pgd_steps attacks the whole network, but only {LAYERS[layers]} "
                "would be trained. Add --set train.layers=all."
            )
        if self.generator != "none":
            sample = context.train.load(sample_rows(len(context.train)), model.spec).images
            if not self._extractor()(sample).edges.any():
                raise InputError(
                    f"No edges were found in {len(sample)} images of {context.train.source}. If "
                    "they are faint, set edge-deformation.edges=both."
                )
            if self.pipeline and (reason := why_untraceable(model)):
                raise UnmetNeedError(
                    f"{model.source} cannot be traced ({reason}), so it could not be saved with "
                    "the generator. Add --set edge-deformation.pipeline=false."
                )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record = context.record
        record.edits = sorted({*record.edits, *self._cues()})
        record.probe_edits += [_ATTACKS] * bool(self.pgd_steps)
        gan = None if self.generator == "none" else self._trained_gan(model, context)
        deformation = Deformation(self.strength, self.grid)
        settings = BatchSettings(
            deformation, self.real, self.pgd_steps, self.epsilon, self.pipeline
        )
        if self.mode == "online":
            online = Online(gan, settings, self.edge_weight, context.schedule.steps)
            return self._fitted(model, online, context)
        with tempfile.TemporaryFile() as file:
            seed = derive_seed(record.seed, "deformations")
            return self._fitted(model, Offline(gan, settings, self.copies, seed, file), context)

    def _fitted(self, model: Classifier, objective: Deforming, context: Context) -> Classifier:
        fitted = context.fit(model, objective)
        if objective.repainter is None:
            return fitted
        context.record.notes.append(
            "The edges and the generator are part of the model. Attacks pass the edges by a "
            "surrogate gradient, so a stronger one may exist."
        )
        return behind(objective.repainter, fitted)

    def _cues(self) -> list[str]:
        return ["texture", *[_ATTACKS] * bool(self.pgd_steps)]

    def _extractor(self) -> EdgeExtractor:
        return EdgeExtractor(self.floor, self.edges == "both", self.pipeline and self.standardise)

    def _trained_gan(self, model: Classifier, context: Context) -> EdgeGan:
        """Trains the GAN. Its cache key omits stage 2's settings, so that variants share it."""
        extractor, steps = self._extractor(), self.generator_steps or context.schedule.steps
        design = self.width, self.generator == "two-branch", self.pixel_weight
        classes = int(context.train.table["label"].max()) + 1
        return context.fit_auxiliary(
            lambda: EdgeGan(extractor, *design, classes, steps),
            model.spec,
            stage="generator",
            steps=steps,
            batch_size=generator_batch(context.schedule.batch_size),
            key=(dataclasses.asdict(extractor), design),
        )

"""The `colour` probe, and its edits, which leave every outline and texture in place."""

import colorsys
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.spec import Colour
from cuecheck.core.table import Table, joined
from cuecheck.cues.colour.view import ColourDetails
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, balanced_sample, scramble
from cuecheck.edits.base import grey, uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import effort, offers, paired
from cuecheck.probing.effort import (
    Margin,
    PullTolerance,
    Sparing,
    Subsample,
    Thorough,
    rule_with_margin,
)
from cuecheck.probing.paired import examples
from cuecheck.probing.probe import (
    CLASSES,
    CausalFinding,
    Cause,
    Equaliser,
    Job,
    Planned,
    require_two_classes,
)
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Rule

_MARGIN = 0.25
_TELLING_SHARE = 0.4  # of the classes of ordinary photographs, whose casts may give them away
_PULLS = paired.pulls("cast")
_PLAIN, _VISIBLE = 0.9, 0.04  # the AUROC and size from which an unused cast is reported


@dataclass(frozen=True)
class Cast:
    """Adds a colour that grows with each pixel's brightness by `slope`; see `tinted`."""

    cue: ClassVar[str] = "colour"
    shift: Colour
    slope: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        shift, slope = torch.tensor(self.shift), torch.tensor(self.slope)
        return batch.with_images(tinted(batch.images, shift, slope))


@dataclass(frozen=True)
class ClassCast:
    """Gives each image the cast of the class that its attribute `TARGET` names.

    With a `control_seed`, the image is made as much lighter or darker instead.
    """

    cue: ClassVar[str] = "colour"
    TARGET: ClassVar[str] = "class of the cast"
    casts: NDArray[np.float64]  # [classes, 3]
    slopes: NDArray[np.float64]
    control_seed: int | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        targets = batch.attributes[self.TARGET].cpu().numpy()
        shifts, slopes = self.casts[targets], torch.from_numpy(self.slopes[targets])
        if self.control_seed is not None:
            lighter = scramble(batch.ids.numpy(), self.control_seed) & np.uint64(1)
            steps = np.linalg.norm(shifts, axis=1) / math.sqrt(3) * np.where(lighter, 1, -1)
            shifts = steps[:, None].repeat(3, 1)
        return batch.with_images(tinted(batch.images, torch.from_numpy(shifts), slopes))


@dataclass(frozen=True)
class Greyscale:
    cue: ClassVar[str] = "colour"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(grey(batch.images).expand(-1, 3, -1, -1))


@dataclass(frozen=True)
class TurnHue:
    """Turns colours about the grey axis, by a random angle of at least `least` degrees."""

    cue: ClassVar[str] = "colour"
    least: float = 60.0

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        degrees = self.least + (360 - 2 * self.least) * uniform(seeds)
        return batch.with_images(hue_turned(batch.images, degrees).clamp_(0, 1))


def tinted(images: Tensor, shifts: Tensor, slopes: Tensor) -> Tensor:
    """Adds `shifts` times `1 + slope * (luma - 0.5)`, as a white balance tints light pixels most.

    A pixel with no room for the tint is darkened, so that white takes it too.
    """
    strength = 1 + slopes.to(images).view(-1, 1, 1, 1) * (grey(images) - 0.5)
    images = images + shifts.to(images)[..., None, None] * strength
    return (images - (images.amax(1, keepdim=True) - 1).clamp_min(0)).clamp_(0, 1)


def hue_turned(images: Tensor, degrees: Tensor) -> Tensor:
    """Turns colours about the grey axis, by [N, 1] angles. The result may leave [0, 1]."""
    angle = degrees.deg2rad()[..., None]
    across = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    turns = angle.cos() * torch.eye(3) + angle.sin() * across + (1 - angle.cos()) / 3
    pixels = images.movedim(1, -1)
    return (pixels.flatten(1, 2) @ turns.to(pixels).mT).view(pixels.shape).movedim(-1, 1)


@register("colour", revision=3)
@dataclass(frozen=True)
class ColourProbe(Planned):
    """Gives other images each class's colour cast, turns hues, and removes colour.

    A cast is a tint over the whole image: how a class's mean colour differs from the others'. The
    control changes brightness by as much. A class relies on its cast if that draws more images to
    it than the control does. Hue and greyscale are only measured, since colour often belongs to
    the object.
    """

    tolerance: PullTolerance = 0.1
    margin: Margin = None
    other_images: Annotated[
        int, Field(ge=1, description="Most images of other classes that get each cast.")
    ] = 200
    thorough: Thorough = None
    sparing: Sparing = False

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        labels = data.table["label"]
        if model.grey:
            raise UnmetNeedError(f"{model.source} takes grey images, so it cannot see colour.")
        require_two_classes(data, "a cast is set against the others")
        parts = []
        for label in paired.present(data.table):
            others, seed = np.flatnonzero(labels != label), run.seed_for("cast", label)
            rows = balanced_sample(data.table, others, self.other_images, seed)
            parts.append(
                {"row": rows, "target": np.full(len(rows), label), "turn": np.arange(len(rows))}
            )
        pairs = Table(joined(parts))
        pairs = pairs.select(np.argsort(pairs["row"], kind="stable"))
        thorough = effort.is_thorough(self.thorough, model)
        probe = replace(self, thorough=thorough, sparing=self.sparing and not thorough)
        subsample = Subsample.of(data, run, thorough, self.sparing)
        first = int((pairs["turn"] < probe._first_look(self._rule.level(len(parts)))).sum())
        if probe.sparing:
            first = max(round(_TELLING_SHARE * first), first // len(parts))
        return Job(
            probe,
            Cost(forward_images=2 * len(subsample.rows) + 2 * first),
            partial(probe._find, model, data, run, pairs, subsample),
            notes=subsample.notes("Hue and greyscale are measured"),
        )

    @property
    def _rule(self) -> Rule:
        return rule_with_margin(self, _MARGIN, ["excess"])

    def _first_look(self, level: float) -> float:
        """How many images get each class's cast before any verdict is drawn."""
        bar = self._rule.clear_below or self.tolerance
        return math.inf if self.thorough else effort.first_look(bar, level)

    def _until_settled(
        self, pairs: Table, outcomes_of: Callable[[Table], Table], level: float
    ) -> Table:
        """Tests the first pairs of every class, and ever more for classes that stay unsettled.

        All classes share each look, so that an image is decoded once for all its casts.
        """
        first, rule = self._first_look(level), self._rule
        looks = np.searchsorted([first, 2 * first], pairs["turn"], "right")
        seen = outcomes_of(pairs.select(looks == 0))
        for look in (1, 2):
            classes = seen.with_columns(own=np.zeros(seen.row_count, bool)).split("target")
            still = [c for c in classes if not effort.is_settled(classes[c], _PULLS, rule, level)]
            if (rest := (looks == look) & np.isin(pairs["target"], still)).any():
                seen = Table(joined([seen, outcomes_of(pairs.select(rest))]))
        return seen

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, pairs: Table, subsample: Subsample
    ) -> Finding:
        edits: paired.Edits = {"hue": TurnHue(), "greyscale": Greyscale()}
        clean, among = paired.clean_table(model, data, run), {"own": 1, **subsample.among}
        own = subsample.added(clean, "Hue and greyscale", model, data, run, edits)
        colours = _mean_colours(model, data, run)
        casts = _class_casts(data.table.with_columns(colour=colours["whole"]), model.outputs)
        slopes = _slopes(data.table["label"], colours, casts)

        aurocs = _cast_aurocs(data.table, colours, casts)
        # Too few images may leave it open whether a cast gives its class away.
        likely = [c for c, one in aurocs.items() if one.value is None or one.value > offers.PRESENT]
        strongest = max(aurocs, key=lambda label: float(np.linalg.norm(casts[label])))
        # Whatever the model answers, a cast that tells so little is no shortcut in these images.
        slight = {c for c, one in aurocs.items() if (one.high or 1) <= offers.PLAIN}
        untested = sorted(slight - {*likely, strongest}) if self.sparing else []
        level = self._rule.level(len(aurocs))
        pairs = pairs.select(~np.isin(pairs["target"], untested))

        def outcomes_of(some: Table) -> Table:
            with run.progress.task("Colour casts", 2 * some.row_count):
                found = _under_casts(model, data, run, some, casts, slopes)
            return own.select(some["row"]).with_columns(target=some["target"], **found)

        others = self._until_settled(pairs, outcomes_of, level)
        blank = paired.not_run(others, len(data))
        table = Table(joined([{**blank, **own, "target": own["label"]}, others]))
        table = table.with_columns(own=table["label"] == table["target"])

        step = float(np.linalg.norm(casts[strongest])) / math.sqrt(3)
        slope = float(slopes[strongest])
        shown = {
            "cast": Cast(tuple(casts[strongest].tolist()), slope),
            "control": Cast((step,) * 3, slope),
        }
        foreign = data.select(data.table["label"] != strongest)
        offered = {
            c: auroc for c, auroc in aurocs.items() if offers.surely_above(auroc, offers.PRESENT)
        }
        return CausalFinding(
            causes=partial(_causes, data, casts, slopes, offered),
            in_data=likely,
            cue="colour",
            table=table,
            measures={
                **_PULLS,
                "gap": paired.gap("clean", "hue", among),
                "greyscale_gap": paired.gap("clean", "greyscale", among),
                "flip_rate": paired.flip_rate("clean", "hue", among, subsample.weight),
                **paired.scores(table, ("clean", *edits), among),
            },
            rule=self._rule,
            class_column="target",
            judged_on_others=True,
            rulings=offers.untested_rulings(data.table, untested, {}),
            exhibits=examples(model, foreign, run, {"clean": None, **shown, **edits}),
            details=ColourDetails(
                casts={
                    data.class_names[c]: casts[c].round(4).tolist() for c in paired.present(own)
                },
                pictured_cast=data.class_names[strongest],
            ).model_dump(),
        )


def _mean_colours(model: Classifier, data: ImageSet, run: Run) -> Arrays:
    """Each image's mean colour, whole and in its middle, and the moments that `_slopes` needs."""

    def work(rows: Index, batch: Batch) -> Arrays:
        down, across = (slice(side // 4, side - side // 4) for side in batch.images.shape[2:])
        parts = {"whole": batch.images, "middle": batch.images[..., down, across]}
        luma = grey(batch.images)
        parts |= {"luma": luma, "square": luma**2, "product": luma * batch.images}
        return {name: part.mean((2, 3)).cpu().numpy() for name, part in parts.items()}

    return run.map(model.spec, data, work, "mean colours")


def _slopes(labels: Index, colours: Arrays, casts: NDArray[np.float64]) -> NDArray[np.float64]:
    """How each cast grows with luma: 0 for an even tint, and 2 for a gain, which spares black."""

    def slope(rows: NDArray[np.bool_], cast: NDArray[np.float64]) -> float:
        mean = {name: values[rows].mean(0, dtype=np.float64) for name, values in colours.items()}
        covariance = (mean["product"] - mean["luma"] * mean["whole"]) @ cast
        return float(covariance / (mean["square"][0] - mean["luma"][0] ** 2 + 0.01))

    slopes = np.zeros(len(casts))
    for label in np.unique(labels):
        cast, own = casts[label], labels == label
        slopes[label] = (slope(own, cast) - slope(~own, cast)) / (cast @ cast + 1e-4)
    return slopes.clip(0, 2)


def _cast_aurocs(table: Table, colours: Arrays, casts: NDArray[np.float64]) -> dict[int, Estimate]:
    """How well each cast gives its class away, in the middle of an image and around it."""
    classes, found = paired.present(table), {}
    for label in classes:
        parts = colours["middle"], colours["whole"] - colours["middle"] / 4
        aurocs = [
            offers.class_auroc(table, part @ casts[label], label, len(classes)) for part in parts
        ]
        found[label] = min(aurocs, key=lambda auroc: auroc.low or 0)
    return found


def _causes(
    data: ImageSet,
    casts: NDArray[np.float64],
    slopes: NDArray[np.float64],
    offered: dict[int, Estimate],
    result: ProbeResult,
) -> list[Cause]:
    found = []
    for label, auroc in offered.items():
        judgement, cast = result.classes[data.class_names[label]], casts[label]
        relies, tint = judgement.verdict == "relies", _tint(cast)
        if not relies and np.linalg.norm(cast) <= _VISIBLE:
            continue
        others = data.select(data.table["label"] != label)
        edit = Cast(tuple(cast.tolist()), float(slopes[label]))
        cause = Cause(
            "relies" if relies else "offered",
            f"Images with {tint} tint are taken for {CLASSES}."
            if relies
            else f"Images of {CLASSES} have {tint} tint that a model could learn to go by.",
            [label],
            evidence=f"The tint alone tells {CLASSES} from the other classes "
            f"{offers.in_words(auroc)}.",
            pull=judgement.estimates["excess"],
            equaliser=Equaliser(edit, others, "the other images get that tint too"),
            breadth=0,
            scenic=True,
            faint=not relies and not offers.surely_above(auroc, _PLAIN),
        )
        found.append(cause)
    return found


def _tint(cast: NDArray[np.float64]) -> str:
    """The name of the cast's hue, such as "a red"."""
    names = ("a red", "a yellow", "a green", "a cyan", "a blue", "a magenta")
    return names[round(6 * colorsys.rgb_to_hsv(*(cast - cast.min()))[0]) % 6]


def _class_casts(table: Table, outputs: int) -> NDArray[np.float64]:
    """[outputs, 3]: each class's mean colour less the other classes', with brightness removed."""
    colours = table.split("label")
    means = np.array([rows["colour"].mean(0, dtype=np.float64) for rows in colours.values()])
    apart = means - (means.sum(0) - means) / (len(means) - 1)
    casts = np.zeros((outputs, 3))
    casts[list(colours)] = apart - apart.mean(1, keepdims=True)
    return casts


def _under_casts(
    model: Classifier,
    data: ImageSet,
    run: Run,
    pairs: Table,
    casts: NDArray[np.float64],
    slopes: NDArray[np.float64],
) -> Arrays:
    """Outcomes for each pair of an image and a class, under the class's cast and its control."""
    targets = {ATTRIBUTE + ClassCast.TARGET: pairs["target"]}
    paired_data = data.with_table(data.table.select(pairs["row"]).with_columns(**targets))
    control = ClassCast(casts, slopes, run.seed_for("brightness"))
    edits = {"cast": ClassCast(casts, slopes), "control": control}
    return paired.columns(run.evaluate(model, paired_data, edits))

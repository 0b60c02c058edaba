"""The randomisation test of Shah et al., "The Pitfalls of Simplicity Bias" (2020)."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.cues.simplicity.view import LogitHistogram, RandomiseDetails
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.npz import Vectors
from cuecheck.data.splitting import Index, chunks, scramble
from cuecheck.edits.swap import Donors, erased
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.masks import Masked, with_masks
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import MeanAuroc, Measure, MixedRatio, MixedSum
from cuecheck.stats.rules import Rule

_MOST_OF_THE_OBJECT = 0.75
_ROWS_AT_ONCE = 8192  # of vectors
_BLOCK = 64  # masks that are loaded at once

CLEAN = "clean"
CONDITIONS = (CLEAN, "control", "region", "rest")
_MOST_SCORED = 20  # classes whose logits are kept for every row, which bounds the memory
_BINS = 30
_MANY_FLIPS, _SMALL_GAP = 0.2, 0.06  # a share of changed answers, and the least it should cost


@register("randomise", revision=1)
@dataclass(frozen=True)
class Randomise(Planned):
    """Shuffles a region or a set of features between examples, and then everything else instead.

    The labels stay where they are, so a shuffled part no longer says anything about the class. The
    model relies on the region alone if shuffling the region costs accuracy, while shuffling
    everything else costs almost none.
    """

    specialised: ClassVar[bool] = True  # an audit that names no region does not mention it

    region: Annotated[
        str,
        Field(
            description="A mask's NAME; top, bottom, left or right; or a box x0,y0,x1,y1. "
            "For vectors, a set (default: simple) or coordinates, as in 0,3-5."
        ),
    ] = ""
    permutations: Annotated[int, Field(ge=1, le=50, description="Shuffles to average.")] = 5
    tolerance: Annotated[
        float,
        Field(
            ge=0, lt=1, description="How much more the region's shuffle must cost than the rest's."
        ),
    ] = 0.03
    kept: Annotated[
        float,
        Field(
            gt=0, lt=1, description="The share of accuracy that must survive the rest's shuffle."
        ),
    ] = 0.95

    @property
    def _rule(self) -> Rule:
        return Rule(above={"excess": self.tolerance, "kept": self.kept})

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if not self.region.strip():
            raise UnmetNeedError(f"It needs a region. {how_to_name(data)}")
        name, masked = with_region(data, self.region, model.spec, run)
        shuffles = Shuffles.drawn(masked.data.table, data.source, self.permutations, run)
        rule, notes = None, list(masked.notes)
        if share_of_object(masked.data, name, model.spec, run) < _MOST_OF_THE_OBJECT:
            rule = self._rule
        else:
            notes.append("The region holds the object, which is no shortcut. It is only measured.")
        return Job(
            replace(self, region=name),
            Cost(forward_images=(1 + len(shuffles.donors)) * len(masked.data)),
            partial(_on_images, model, masked.data, run, name, shuffles, rule, masked.doubts),
            inputs={f"masks:{name}": masked.data.fingerprint()},
            notes=notes,
        )

    def plan_vectors(
        self,
        logits: Callable[[NDArray[np.float32]], Tensor],
        data: Vectors,
        class_names: Sequence[str],
        run: Run,
    ) -> Job:
        name = self.region.strip() or "simple"
        coordinates = data.coordinates(name)
        if len(coordinates) == data.rows.shape[1]:
            raise InputError(
                f"randomise.region={name} is every coordinate of {data.source}. Leave some out."
            )
        shuffles = Shuffles.drawn(data.table, data.source, self.permutations, run)

        def work(rows: Index) -> Arrays:
            found = shuffles.answers(CLEAN, logits(data.rows[rows]))
            for key, donors in shuffles.donors.items():
                found |= shuffles.answers(key, logits(data.mixed(rows, donors[rows], coordinates)))
            return found

        def measure() -> Finding:
            found = joined([work(rows) for rows in chunks(data.table["id"], _ROWS_AT_ONCE)])
            return shuffles.finding(found, name, self._rule, class_names, coordinates.tolist())

        cost = Cost(forward_images=(1 + len(shuffles.donors)) * len(data.rows))
        return Job(replace(self, region=name), cost, measure)


@dataclass(frozen=True)
class Shuffles:
    """The permutations of one test, and the finding that the model's answers on them make."""

    table: Table
    rounds: int
    donors: Mapping[str, Index]  # for `any N` and `same N`: the row whose region each row takes
    scored: Index  # the classes whose logits are kept

    @classmethod
    def drawn(cls, table: Table, source: str, rounds: int, run: Run) -> Self:
        ids, labels = table["id"], table["label"]
        if len(classes := np.unique(labels)) < 2:
            raise UnmetNeedError(
                f"{source} has one class only, so a shuffle cuts no tie to the label. Add another."
            )
        donors = {
            f"{kind} {turn}": cycled(groups, scramble(ids, run.seed_for("randomise", kind, turn)))
            for turn in range(rounds)
            for kind, groups in (("any", np.zeros_like(labels)), ("same", labels))
        }
        order = np.argsort(scramble(classes, run.seed_for("randomise", "classes")))
        known = Table({name: table[name] for name in ("id", "label", "unit")})
        return cls(known, rounds, donors, np.sort(classes[order[:_MOST_SCORED]]))

    def answers(self, name: str, logits: Tensor) -> Arrays:
        """Returns the predictions, and each scored class's log-odds against all other outputs."""
        odds = []
        for output in self.scored.tolist():
            others = logits.clone()
            others[:, output] = -torch.inf
            odds.append(logits[:, output] - others.logsumexp(1))
        found = {name: logits.argmax(1), f"{name} logits": torch.stack(odds, 1)}
        return {key: values.cpu().numpy() for key, values in found.items()}

    def finding(
        self,
        found: Arrays,
        region: str,
        rule: Rule | None,
        class_names: Sequence[str],
        coordinates: list[int] | None = None,
    ) -> Finding:
        """Measures the shuffles. `found` has the `answers` for `clean` and each of `donors`."""
        table = Table(joined([self._round(found, turn) for turn in range(self.rounds)]))
        notes = []
        if (classes := len(np.unique(table["label"]))) > len(self.scored):
            notes.append(
                f"AUROC and the logits cover {len(self.scored)} of {classes:,} classes, drawn at "
                "random. Accuracy covers all."
            )
        recalls = {f"{name}_recall": _accuracy(name, {"own": 1}) for name in CONDITIONS}
        return Finding(
            cue=region,
            table=table,
            measures=self._measures(),
            rule=rule,
            per_class=paired.per_present_class(table, recalls),
            details=RandomiseDetails(
                region=region, logits=self._histograms(table, class_names), coordinates=coordinates
            ).model_dump(exclude_none=True),
            notes=notes,
            doubts=_doubts(table, region),
        )

    def _round(self, found: Arrays, turn: int) -> Arrays:
        own = np.arange(self.table.row_count)
        donors = self.donors[f"any {turn}"]
        hosts, same_class = np.argsort(donors), np.argsort(self.donors[f"same {turn}"])
        columns = {**self.table, "permutation": np.full(len(own), turn)}
        # For each condition: the pass, where in it a row's input is, and the row's partner there.
        for name, (source, rows, partners) in {
            CLEAN: (CLEAN, own, own),
            "control": (f"same {turn}", same_class, same_class),
            "region": (f"any {turn}", own, donors),
            "rest": (f"any {turn}", hosts, hosts),
        }.items():
            columns[name] = found[source][rows]
            columns[f"{name}_logits"] = found[f"{source} logits"][rows]
            columns[_partner(name)] = self.table["unit"][partners]
        return columns

    def _measures(self) -> dict[str, Measure]:
        def gap(before: str, after: str) -> Measure:
            shares = paired.accuracy(before), paired.accuracy(after)
            partners = _partner(before), _partner(after)
            return MixedSum(shares=shares, factors=(1, -1), partners=partners)

        measures: dict[str, Measure] = {
            "gap": gap(CLEAN, "region"),
            "rest_gap": gap(CLEAN, "rest"),
            "control_gap": gap(CLEAN, "control"),
            "excess": gap("rest", "region"),
            "kept": MixedRatio(
                before=paired.accuracy("control"),
                after=paired.accuracy("rest"),
                partners=(_partner("control"), _partner("rest")),
            ),
        }
        for name in CONDITIONS:
            measures[f"{name}_accuracy"] = _accuracy(name)
            measures[f"{name}_auroc"] = MeanAuroc(
                column=f"{name}_logits",
                classes=tuple(self.scored.tolist()),
                partner=_partner(name),
                worse="lower",
            )
        return measures

    def _histograms(self, table: Table, class_names: Sequence[str]) -> list[LogitHistogram]:
        """Bins each class's log-odds over its own rows, unchanged and under both shuffles."""
        charts = []
        for column, label in enumerate(self.scored.tolist()):
            own = table["label"] == label
            odds = {
                name: table[f"{name}_logits"][own, column] for name in (CLEAN, "region", "rest")
            }
            # Symmetric, so that zero is an edge. The outer bins take the few that lie beyond.
            reach = float(f"{np.quantile(np.abs(list(odds.values())), 0.995):.2g}") or 1.0
            shares = {}
            for name, values in odds.items():
                clipped = values.astype(np.float64).clip(-reach, reach)
                counts = np.histogram(clipped, _BINS, (-reach, reach))[0]
                shares[name] = (counts / len(values)).round(4).tolist()
            charts.append(LogitHistogram(class_name=class_names[label], reach=reach, shares=shares))
        return charts


def _on_images(
    model: Classifier,
    data: ImageSet,
    run: Run,
    name: str,
    shuffles: Shuffles,
    rule: Rule | None,
    doubts: Sequence[str],
) -> Finding:
    edits: dict[str, TakeRegion | None] = {CLEAN: None}
    for key, rows in shuffles.donors.items():
        edits[key] = TakeRegion(name, Donors(data, model.spec, data.table["id"], rows))

    def work(rows: Index, batch: Batch) -> Arrays:
        found: Arrays = {}
        for key, edit in edits.items():
            found |= shuffles.answers(key, run.logits(model, run.edited(batch, edit).images))
        return found

    with run.progress.task(f"Shuffling {name}", len(edits) * len(data)):
        found = run.map(model, data, work, ("randomise", run.identities(edits), shuffles.scored))

    def lent_out(key: str) -> TakeRegion:
        hosts = Donors(data, model.spec, data.table["id"], np.argsort(shuffles.donors[key]))
        return TakeRegion(name, hosts, reversed=True)

    shown = {
        CLEAN: None,
        "control": lent_out("same 0"),
        "region": edits["any 0"],
        "rest": lent_out("any 0"),
    }
    finding = shuffles.finding(found, name, rule, data.class_names)
    doubts = [*doubts, *finding.doubts]
    return replace(finding, exhibits=paired.examples(model, data, run, shown, 4), doubts=doubts)


@dataclass(frozen=True)
class TakeRegion:
    """Puts the donor's region on the image or, if `reversed`, the image's region on the donor."""

    cue: ClassVar[str] = "randomise"
    name: str
    donors: Donors
    reversed: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        lent = self.donors.lent_to(batch)
        host, guest = (lent, batch) if self.reversed else (batch, lent)
        old, new, images = host.masks[self.name], guest.masks[self.name], host.images
        # Where the new region hides the old one, no pixel outside it need change.
        if (showing := (old & ~new).flatten(1).any(1)).any():
            images = torch.where(showing.view(-1, 1, 1, 1), erased(images, [old]), images)
        return batch.with_images(torch.where(new, guest.images, images))


def how_to_name(data: ImageSet) -> str:
    masks = f"a mask ({listing(data.mask_names)}), " if data.mask_names else ""
    return (
        f"Set randomise.region to {masks}top, bottom, left, right, or a box x0,y0,x1,y1 in the "
        "pixels that the model sees."
    )


def with_region(data: ImageSet, typed: str, spec: InputSpec, run: Run) -> tuple[str, Masked]:
    """Reads the `region` setting, and returns its name and the images with a mask of that name."""
    name = typed.strip().casefold()
    name = OBJECT if name == "mask" else name.removeprefix("mask_")
    if name in data.mask_names:
        return name, with_masks(data, name, spec, run)
    height, width = spec.shape
    box: tuple[int, ...] = {
        "top": (0, 0, width, height // 2),
        "bottom": (0, height // 2, width, height),
        "left": (0, 0, width // 2, height),
        "right": (width // 2, 0, width, height),
    }.get(name, ())
    if re.fullmatch(r"[0-9]{1,9}([ ,]+[0-9]{1,9}){3}", name):
        box = tuple(map(int, re.split("[ ,]+", name)))
        name = ",".join(map(str, box))
    if not box:
        raise InputError(f"{data.source} has no region '{typed}'. {how_to_name(data)}")
    left, top, right, bottom = box
    if not (left < right <= width and top < bottom <= height) or box == (0, 0, width, height):
        raise InputError(
            f"randomise.region={name} is not a part of an image {width} wide and {height} high. "
            "Give the top left corner and then the bottom right, and leave some of the image out."
        )

    def maker(rows: Table, spec: InputSpec) -> Tensor:
        masks = torch.zeros(rows.row_count, 1, *spec.shape, dtype=torch.bool)
        masks[..., top:bottom, left:right] = True
        return masks

    return name, Masked(data.with_mask(name, np.full(len(data), str(box)), maker))


def share_of_object(data: ImageSet, name: str, spec: InputSpec, run: Run) -> float:
    """Measures the share of the objects' area that lies in the region, or 0 if none is marked."""
    if OBJECT in data.mask_names:
        with suppress(UnmetNeedError):  # none of its masks can be used
            return _overlap(with_masks(data, OBJECT, spec, run, optional=True).data, name, spec)
    return 0.0


def _overlap(data: ImageSet, name: str, spec: InputSpec) -> float:
    inside = whole = 0
    for rows in chunks(np.arange(len(data)), _BLOCK):
        objects = data.masks(rows, spec, OBJECT)
        inside += int((objects & data.masks(rows, spec, name)).sum())
        whole += int(objects.sum())
    return inside / max(whole, 1)


def cycled(groups: Index, draws: np.ndarray) -> Index:
    """Returns the permutation that sends each row to the next of its group, ordered by `draws`."""
    order = np.lexsort((draws, groups))
    partners = np.empty(len(order), np.int64)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        partners[members] = np.roll(members, -1)
    return partners


def _doubts(table: Table, region: str) -> list[str]:
    """Warns if the region seems independent of the label, since no shuffle then costs accuracy."""
    flips, other_flips = (float(np.mean(table[c] != table[CLEAN])) for c in ("region", "rest"))
    lost = paired.gap(CLEAN, "region").estimate(table).value or 0
    if flips < max(_MANY_FLIPS, other_flips) or lost > _SMALL_GAP:
        return []
    return [
        f"Shuffling '{region}' changes {flips:.0%} of the answers, yet costs little accuracy. If "
        "this data was balanced over it, audit data in which it agrees with the label."
    ]


def _partner(condition: str) -> str:
    return "unit" if condition == CLEAN else f"{condition}_donor"


def _accuracy(name: str, among: paired.Among = None) -> Measure:
    share = paired.accuracy(name, among)
    return MixedSum(shares=(share,), factors=(1,), partners=(_partner(name),), worse="lower")

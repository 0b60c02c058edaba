"""The `border` probe and its edits: whether an image's edge gives its class away, and is used."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.border import view
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import grey, quick_uniform
from cuecheck.edits.swap import Donors
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import donors, effort, features, offers, paired
from cuecheck.probing.attribution import margins
from cuecheck.probing.effort import PullTolerance, Thorough
from cuecheck.probing.masks import Masked
from cuecheck.probing.paired import as_bytes, examples
from cuecheck.probing.probe import (
    CLASSES,
    CausalFinding,
    Cause,
    Equaliser,
    Job,
    Planned,
    flagged,
    require_two_classes,
)
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import MeanRise, Measure
from cuecheck.stats.rules import Rule

THIN, THICK = 1 / 16, 1 / 8  # of each side
_FADE = 1 / 16

# The third of the image, down and across, that each part of the border lies in.
_THIRDS = {
    "top left": (0, 0),
    "top": (0, 1),
    "top right": (0, 2),
    "left": (1, 0),
    "right": (1, 2),
    "bottom left": (2, 0),
    "bottom": (2, 1),
    "bottom right": (2, 2),
}
PARTS = tuple(_THIRDS)

_DEPTHS = 8
_TILES = 16  # along each side
_NEARLY = 0.1  # a frame explains the border's AUROC if its own comes this near
_VISIBLE = 0.1  # the least that a frame adds to the score for straight edges
_ALIKE = 0.3  # the squared Mahalanobis distance below which a border looks like the middle

_READ_A_CLASS, _MOST_READ = 100, 3000
_FIRST_LOOK = 24
_SHOWN = 5
_MOST_PARTLY, _STRONG = 3, 0.4  # the most classes tested on a partial cue, and the pull needed
_PLAIN = 0.95  # the AUROC that sound data seldom passes, though its objects reach the edge
_COLUMNS = ("id", "label", "unit", "clean", "edited", "control", "target", "own")

_MEASURES: dict[str, Measure] = {
    **paired.pulls(),
    # It still moves when the model is so sure that no answer changes.
    "margin_share": MeanRise(before="control_share", after="edited_share"),
}
_LOCATING_HOSTS = 6


def border(shape: tuple[int, ...], width: float, part: str | None = None) -> Tensor:
    """[H, W]: true in the outer `width` of each side, or only in one of `PARTS` of that."""
    near, within = [], []
    for side, third in zip(shape[-2:], _THIRDS.get(part or "", (None, None)), strict=True):
        places = torch.arange(side)
        near.append(torch.minimum(places, places.flip(0)) < max(round(width * side), 1))
        within.append(places >= 0 if third is None else 3 * places // side == third)
    return (near[0][:, None] | near[1]) & within[0][:, None] & within[1]


@dataclass(frozen=True)
class BorderOnly:
    """Keeps the thin border of each image, and turns the rest plain grey."""

    cue: ClassVar[str] = "border"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        kept = border(batch.images.shape, THIN).to(batch.images.device)
        return batch.with_images(torch.where(kept, batch.images, 0.5))


@dataclass(frozen=True)
class ShuffledTiles:
    """Cuts each image into small tiles and shuffles them, so that no shape is left."""

    cue: ClassVar[str] = "border"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images.clone()
        height, width = (max(side // _TILES, 1) for side in images.shape[2:])
        tiles = images.unfold(2, height, height).unfold(3, width, width)  # a view of `images`
        order = quick_uniform(seeds, tiles.shape[2] * tiles.shape[3]).argsort(1).to(images.device)
        shuffled = tiles.flatten(2, 3).take_along_dim(order[:, None, :, None, None], 2)
        tiles.copy_(shuffled.view(tiles.shape))
        return batch.with_images(images)


@dataclass(frozen=True)
class SwapBorder:
    """The outer `width`, or one `part` of it, comes from each image's donor.

    It fades into the image, since a seam would look like a frame whoever the donor was.
    """

    cue: ClassVar[str] = "border"
    donors: Donors
    width: float = THICK
    part: str | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        donated = self.donors.lent_to(batch).images
        return batch.with_images(with_border(batch.images, donated, self.width, self.part))


def with_border(images: Tensor, donated: Tensor, width: float, part: str | None = None) -> Tensor:
    widths = torch.linspace(width, width + _FADE, 8).tolist()
    lent = torch.stack([border(images.shape, w, part) for w in widths]).float().mean(0)
    return images.lerp(donated, lent.to(donated))


@dataclass(frozen=True)
class BorderScore:
    """How well its border gives one class away, measured without the model's answers."""

    auroc: Estimate  # of the thin border alone, for this class against the others
    framed: bool  # straight edges along its sides are what gives the class away
    fills_frame: bool  # the class's borders look like its middles, as with tissue or fabric
    typical: Index  # the rows of the class, with the most telling border first


def score_borders(model: Classifier, data: ImageSet, run: Run) -> dict[int, BorderScore]:
    """Scores each class by a linear classifier that sees only the thin border.

    It reads the model's last features, or else its logits, and the border's colour and detail.
    """

    def work(rows: Index, batch: Batch) -> Arrays:
        images = batch.images.float().cpu()
        plain = {"plain": _colour_and_detail(images), "step": _step_to_middle(images)}
        return {"frame": _frame_score(images), **plain}

    with run.progress.task("Reading the borders alone", len(data)):
        found = features.features_of(model, data, run, {"seen": BorderOnly()})
        found |= run.map(model.spec, data, work, "border alone")
    read = np.concatenate([_standardised(found[name]) for name in ("seen", "plain")], 1)
    labels, seed = data.table["label"], run.seed_for("border folds")

    def scores_among(rows: Index) -> dict[int, BorderScore]:
        table, frames, by_class = data.table.select(rows), found["frame"][rows], {}
        scores, classes = offers.held_out_scores(read[rows], table, seed), paired.present(table)
        for label, values in zip(classes, scores.T, strict=True):
            own = table["label"] == label
            auroc = offers.class_auroc(table, values, label)
            frame = offers.class_auroc(table, frames, label, len(classes))
            as_telling = (frame.value or 0) > (auroc.value or 0) - _NEARLY
            visible = np.median(frames[own]) - np.median(frames[~own]) > _VISIBLE
            if framed := bool(as_telling and visible) and offers.surely_above(
                frame, offers.PRESENT
            ):
                auroc, values = frame, frames
            fills = not framed and _distance_from_zero(found["step"][rows[own]]) < _ALIKE
            typical = rows[own][np.argsort(-values[own], kind="stable")]
            by_class[label] = BorderScore(auroc, framed, fills, typical)
        return by_class

    by_class = scores_among(np.arange(len(data)))
    # A frame on one class gives the others away too, so those are set only against each other.
    plain = [label for label, score in by_class.items() if not score.framed]
    if len(plain) == 1:
        by_class[plain[0]] = replace(by_class[plain[0]], auroc=Estimate())
    elif 1 < len(plain) < len(by_class):
        by_class |= scores_among(np.flatnonzero(np.isin(labels, plain)))
    return by_class


def score_tiles(model: Classifier, data: ImageSet, run: Run) -> dict[int, Estimate]:
    """Each class's AUROC by a linear classifier that sees only small shuffled tiles."""
    with run.progress.task("Reading shuffled tiles", len(data)):
        seen = features.features_of(model, data, run, {"seen": ShuffledTiles()})["seen"]
    scores = offers.held_out_scores(_standardised(seen), data.table, run.seed_for("border folds"))
    return {
        label: offers.class_auroc(data.table, values, label)
        for label, values in zip(paired.present(data.table), scores.T, strict=True)
    }


def _standardised(values: NDArray[Any]) -> NDArray[Any]:
    """Scales features to a total variance of about 1, without inflating flat ones."""
    spread = values.std(0)
    scale = (spread + 0.1 * spread.mean() + 1e-6) * np.sqrt(values.shape[1])
    return np.asarray((values - values.mean(0)) / scale, np.float32)


def _colour_and_gradients(images: Tensor) -> Tensor:
    """[N, 5, H, W]: colour, and the size of the step to the next pixel down and across."""
    luma = grey(images)
    steps = [luma.diff(dim=axis, append=luma.narrow(axis, -2, 1)).abs() for axis in (2, 3)]
    return torch.cat([images, *steps], 1)


def _masked_means(maps: Tensor, masks: list[Tensor]) -> Tensor:
    """[N, channels, masks]: the mean of each channel within each of the [H, W] masks."""
    weights = torch.stack(masks).flatten(1).float()
    return maps.flatten(2) @ (weights / weights.sum(1, keepdim=True).clamp_min(1)).T


def _colour_and_detail(images: Tensor) -> NDArray[np.float32]:
    """The colour and detail of each part of the thin border, and at each depth within it."""
    shape, maps = images.shape, _colour_and_gradients(images)
    nested = [border(shape, THIN * (depth + 1) / _DEPTHS) for depth in range(0, _DEPTHS, 2)]
    masks = [*(border(shape, THIN, part) for part in PARTS), *nested]
    means = _masked_means(maps, masks)
    spreads = (_masked_means(maps[:, 1:2] ** 2, masks) - means[:, 1:2] ** 2).clamp_min(0)
    return torch.cat([means[:, :3], means[:, 3:].sqrt(), spreads.sqrt()], 1).flatten(1).numpy()


def _frame_score(images: Tensor) -> NDArray[np.float32]:
    """The clearest step that runs straight along most of a side, averaged over the four sides."""
    steps = []
    for maps in (grey(images)[:, 0], grey(images)[:, 0].mT):
        depth = max(round(0.1 * maps.shape[1]), 3) + 1
        for strip in (maps[:, :depth], maps[:, -depth:]):
            steps.append((strip[:, 2:] - strip[:, :-2]).median(2).values.abs().amax(1).sqrt())
    return torch.stack(steps).mean(0).numpy()


def _step_to_middle(images: Tensor) -> NDArray[np.float32]:
    """How the border's colour and detail differ from the middle's, in the same image."""
    means = _masked_means(
        _colour_and_gradients(images), [border(images.shape, THIN), ~border(images.shape, 0.3)]
    )
    return (means[..., 0] - means[..., 1]).numpy()


def _distance_from_zero(steps: NDArray[Any]) -> float:
    """The squared Mahalanobis distance of the mean step from zero, less what chance adds."""
    if len(steps) <= 2 * steps.shape[1]:
        return np.inf
    mean, spread = steps.mean(0), np.cov(steps.T) + 0.003**2 * np.eye(steps.shape[1])
    return float(mean @ np.linalg.solve(spread, mean) - steps.shape[1] / len(steps))


@dataclass(frozen=True)
class BorderSwaps:
    """Gives a class's borders to other classes' images, and records the model's answers."""

    model: Classifier
    data: ImageSet
    lenders: ImageSet  # the audited images themselves, or the training images
    run: Run
    framed: Collection[int]  # the classes that have a frame
    _seen: dict[tuple[int, bytes], Arrays] = field(default_factory=dict, init=False)

    @cached_property
    def _has_control(self) -> NDArray[np.bool_]:
        """For each image, whether another image of its class can lend it a border."""
        return np.asarray(self._lending(self.data.table, self.data.table["label"]) != donors.NOBODY)

    def _clean(self, rows: Index) -> Table:
        """An audit has scored all its own images, but none that were equalised."""
        part = self.data.select(rows)
        return paired.clean_table(self.model, part if part.is_edited else self.data, self.run, part)

    def width(self, label: int) -> float:
        """The width to swap. It is thin for a frame, so that no scenery comes along with it."""
        return THIN if label in self.framed else THICK

    def hosts(self, label: int, count: int) -> Index:
        """Draws up to `count` images of the other classes to receive the class's border."""
        able = (self.data.table["label"] != label) & self._has_control
        seed = self.run.seed_for("border hosts", label)
        return balanced_sample(self.data.table, np.flatnonzero(able), count, seed)

    def edits(self, rows: Index, label: int) -> dict[str, SwapBorder]:
        """The swap to borders of the class `label`, and its control within each image's class."""
        table = self.data.table.select(rows)
        return {
            "edited": SwapBorder(self._donors(table, np.full(len(rows), label)), self.width(label)),
            "control": SwapBorder(self._donors(table, table["label"]), self.width(label)),
        }

    def equaliser(self) -> tuple[SwapBorder, ImageSet]:
        """The edit that gives every image a random class's border, and the images it can edit."""
        lenders = None if self.lenders is self.data else self.lenders
        pairing = donors.pair(self.data, lenders, self.model.spec, self.run)
        return SwapBorder(pairing.random), pairing.data

    def framing(self, label: int) -> Equaliser:
        """Frames all the other classes' images, where a random swap would frame only a few."""
        rows = np.sort(self.hosts(label, len(self.data)))
        edit = self.edits(rows, label)["edited"]
        return Equaliser(edit, self.data.select(rows), "the other images get that frame too")

    def outcomes(self, label: int, distance: float, rows: Index) -> Table:
        """The answers for `rows` under both swaps, and their log-odds as a share of `distance`."""
        if (key := (label, rows.tobytes())) not in self._seen:  # a first look may open a full test
            self._seen[key] = self._scored(rows, label, self.edits(rows, label))
        found = dict(self._seen[key])
        clean = self._clean(rows)
        known = {name: clean[name] for name in ("id", "label", "unit", "clean")}
        shares = {
            f"{name}_share": found.pop(f"{name}_odds") / distance for name in ("edited", "control")
        }
        roles = {"target": np.full(len(rows), label), "own": np.zeros(len(rows), bool)}
        return Table({**known, **found, **shares, **roles})

    def taken_for(self, label: int, rows: Index) -> float:
        """The share of `rows` that are taken for the class once they have its border."""
        edit = {"edited": self.edits(rows, label)["edited"]}
        return float(np.mean(self._scored(rows, label, edit)["edited"] == label))

    def part_shares(self, label: int) -> dict[str, float]:
        """The share of the border's effect on the class's log-odds that each part carries."""
        rows = self.hosts(label, _LOCATING_HOSTS)
        lending = self.edits(rows, label)["edited"].donors
        edits = {
            "none": None,
            **{part: SwapBorder(lending, self.width(label), part) for part in PARTS},
        }
        found = self._scored(rows, label, edits)
        rises = np.array([(found[f"{p}_odds"] - found["none_odds"]).mean() for p in PARTS]).clip(0)
        return dict(zip(PARTS, (rises / max(rises.sum(), 1e-9)).round(2).tolist(), strict=True))

    def distance(self, label: int) -> float:
        """How much higher the class's mean log-odds are on its own images than on the others."""
        own = self.data.table["label"] == label
        rows = [
            balanced_sample(self.data.table, np.flatnonzero(side), 16, self.run.seed_for("border"))
            for side in (own, ~own)
        ]
        odds = self._scored(np.concatenate(rows), label, {"none": None})["none_odds"]
        return max(float(odds[: len(rows[0])].mean() - odds[len(rows[0]) :].mean()), 1.0)

    def _scored(self, rows: Index, label: int, edits: Mapping[str, SwapBorder | None]) -> Arrays:
        with self.run.progress.task("Border", len(rows) * len(edits)):
            scored = self.run.evaluate(self.model, self.data.select(rows), edits, keep_logits=True)
        found = {}
        for name, own in scored.items():
            found[name] = own["logits"].argmax(1)
            found[f"{name}_odds"] = margins(torch.from_numpy(own["logits"]), label).numpy()
        return found

    def _lending(self, takers: Table, wanted: Index) -> Index:
        shared, seed = self.lenders is self.data, self.run.seed_for("border donors")
        return donors.assign(takers, self.lenders.table, wanted, shared, seed)

    def _donors(self, takers: Table, wanted: Index) -> Donors:
        return Donors(self.lenders, self.model.spec, takers["id"], self._lending(takers, wanted))


@register("border", revision=1)
@dataclass(frozen=True)
class BorderProbe(Planned):
    """Checks whether the edge of an image gives its class away, and whether the model uses that.

    Tags, rulers, frames and scenery lie near the edge. First, a learner sees only the outer
    sixteenth of each image. If that gives a class away, other images get the outer eighth of an
    image of that class. The control is the edge of another image of their own class.
    """

    allowed_by: ClassVar[tuple[str, ...]] = ("background",)

    tolerance: PullTolerance = 0.1
    offered: Annotated[
        float, Field(ge=0.5, lt=1, description="The AUROC above which a border gives a class away.")
    ] = 0.9
    other_images: Annotated[
        int,
        Field(ge=10, description="Most images that get a class's border, unless fewer settle it."),
    ] = 200
    thorough: Thorough = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        require_two_classes(data, "its border is set against the others'")
        probe = replace(self, thorough=effort.is_thorough(self.thorough, model))
        read = _sample(data, run)
        # A test set may be balanced on purpose, and then only the training images show the offer.
        pool = (
            donors.DonorPool(None) if data.is_edited else donors.donor_pool(None, read, run, Masked)
        )
        cost = Cost(forward_images=len(read) + min(len(data), 6 * _FIRST_LOOK))
        inputs = {} if pool.data is None else {"training": pool.data.fingerprint()}
        return Job(probe, cost, partial(probe._find, model, data, run, read, pool.data), inputs)

    def sees_sources(self, model: Classifier, data: ImageSet, run: Run) -> bool:
        """Whether shuffled tiles, or the thin border, plainly give every class away.

        An edit that merely hides one of the two, as dark corners do, has explained nothing.
        """
        read = _sample(data, run)
        if all((auroc.value or 0) > _PLAIN for auroc in score_tiles(model, read, run).values()):
            return True
        return all((s.auroc.value or 0) > _PLAIN for s in score_borders(model, read, run).values())

    def _offered(self, found: Mapping[int, BorderScore], read: ImageSet) -> list[int]:
        """The classes that are large enough to judge, and that their border gives away."""
        judged = sorted(found.keys() - offers.small_classes(read.table).keys())
        return [
            c
            for c in judged
            if found[c].framed or offers.surely_above(found[c].auroc, self.offered)
        ]

    def _rule(self, found: Mapping[int, BorderScore]) -> Rule:
        """The rule judges answers, and also scores if the border gives every class away.

        Any border moves a model's scores a little, since objects reach it. But where the classes
        come from different sources, a model can be too sure for any answer to change.
        """
        measures = ["excess", *["margin_share"] * _gives_every_class_away(found)]
        return effort.rule_with_wide_margin(dict.fromkeys(measures, self.tolerance), "any")

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, read: ImageSet, training: ImageSet | None
    ) -> Finding:
        found, lenders = score_borders(model, read, run), data
        if training is not None and not self._offered(found, read):
            theirs = score_borders(model, training, run)
            if self._offered(theirs, training):
                found, read, lenders = theirs, training, training
        offered = self._offered(found, read)
        if 2 * sum(score.fills_frame for score in found.values()) <= len(found):
            filling = []
        elif (filling := [c for c in offered if found[c].fills_frame]) and filling == offered:
            raise UnmetNeedError(
                "The subject fills the frame: the edge of these images looks like their middle, "
                "so it is part of the object."
            )
        offered = [label for label in offered if label not in filling]
        swaps = BorderSwaps(model, data, lenders, run, [c for c in offered if found[c].framed])
        rule, short = self._rule(found), offers.small_classes(read.table)
        tested = [c for c in found if c not in short] if self.thorough else offered
        tables = {c: self._tested(swaps, c, rule, rule.level(len(tested))) for c in tested}
        partly = {c: found[c] for c in found if c not in (*offered, *filling, *short)}
        strong = self._partial_cues(swaps, partly, tables)
        tables, offered = tables | strong, [*offered, *strong]
        shares = {c: _MEASURES["margin_share"].estimate(tables[c]).value or 0 for c in offered}
        top = max(offered, key=shares.__getitem__, default=None)
        names, sizes = data.class_names, np.bincount(data.table["label"])
        for label in found.keys() - {*offered, *short}:
            if more := offers.images_to_settle(found[label].auroc, self.offered, int(sizes[label])):
                short[label] = more
        aurocs = [score.auroc for score in found.values()]
        telling = _gives_every_class_away(found) and view.nearly_perfect(aurocs)
        tiles = score_tiles(model, read, run) if telling else {}
        details = view.BorderDetails(
            tiles={names[label]: auroc for label, auroc in tiles.items()},
            offers={names[label]: score.auroc for label, score in found.items()},
            offered=[names[label] for label in offered],
            filling=[names[label] for label in filling],
            from_training=lenders is not data,
            pictured=None if top is None else names[top],
            framed=top in swaps.framed,
            parts=swaps.part_shares(top)
            if top is not None and shares[top] > self.tolerance
            else {},
            too_small=len(short),
        )
        untested = [label for label in found if label not in offered]
        nothing = {name: np.zeros(0, int) for name in (*_COLUMNS, "edited_share", "control_share")}
        return CausalFinding(
            cue="border",
            table=Table(joined(list(tables.values())) if tables else nothing),
            measures=_MEASURES,
            rule=rule,
            class_column="target",
            judged_on_others=True,
            rulings=offers.untested_rulings(data.table, untested, short),
            exhibits={} if top is None else {EXAMPLES: _pictures(swaps, top, read, found[top])},
            details=details.model_dump(),
            causes=partial(_causes, swaps, found, offered, details),
        )

    def _partial_cues(
        self, swaps: BorderSwaps, found: Mapping[int, BorderScore], known: Mapping[int, Table]
    ) -> dict[int, Table]:
        """Tests the classes that the border gives away only in part, and keeps those that pull
        hard.

        That is how a cue on only some of a class's images looks. No object's edge pulls as much.
        """
        telling = [
            c
            for c, o in found.items()
            if offers.surely_above(o.auroc, offers.PRESENT) and not o.fills_frame
        ]
        telling = sorted(telling, key=lambda c: -(found[c].auroc.low or 0))[:_MOST_PARTLY]
        rule, strong = Rule(above={"excess": max(_STRONG, self.tolerance)}), {}
        for label in telling:
            hosts = swaps.hosts(label, _FIRST_LOOK)
            if label not in known and swaps.taken_for(label, hosts) <= _STRONG:
                continue  # whatever the control would do
            table = known.get(label) or swaps.outcomes(label, 1.0, hosts)
            if (_MEASURES["excess"].estimate(table).value or 0) > _STRONG:
                level = rule.level(len(telling))
                table = known.get(label) or self._tested(swaps, label, rule, level)
                if effort.verdict_of(table, _MEASURES, rule, level) == "relies":
                    strong[label] = table
        return strong

    def _tested(self, swaps: BorderSwaps, label: int, rule: Rule, level: float) -> Table:
        hosts = swaps.hosts(label, self.other_images)
        looks = [hosts] if self.thorough else np.split(hosts, _FIRST_LOOK * 2 ** np.arange(3))
        outcomes = partial(swaps.outcomes, label, swaps.distance(label))
        return effort.until_settled(looks, outcomes, _MEASURES, rule, level)


def _gives_every_class_away(found: Mapping[int, BorderScore]) -> bool:
    return all(offers.surely_above(o.auroc, _PLAIN) and not o.framed for o in found.values())


def _sample(data: ImageSet, run: Run) -> ImageSet:
    classes = len(paired.present(data.table))
    most = max(min(_READ_A_CLASS * classes, _MOST_READ), 2 * offers.FEWEST_UNITS * classes)
    return data.select(paired.sampled(data, most, run, "border"))


def _pictures(swaps: BorderSwaps, label: int, read: ImageSet, score: BorderScore) -> Arrays:
    rows, spec = swaps.hosts(label, 3), swaps.model.spec
    edits = {"clean": None, **swaps.edits(rows, label)}
    shown = examples(swaps.model, swaps.data.select(rows), swaps.run, edits)[EXAMPLES]
    images = read.load(score.typical[:_SHOWN], spec).images
    dimmed = torch.where(border(spec.shape, THICK), images, 0.4 + 0.2 * images)
    return {**shown, "borders": as_bytes(dimmed)}


def _causes(
    swaps: BorderSwaps,
    found: Mapping[int, BorderScore],
    offered: list[int],
    details: view.BorderDetails,
    result: ProbeResult,
) -> list[Cause]:
    if not offered:
        return []
    used, names = flagged(result, swaps.data), swaps.data.class_names
    labels = used or offered
    framed = all(label in swaps.framed for label in labels)
    details = details.model_copy(update={"framed": framed})
    # Of two classes, the border that gives one away gives the other away too.
    whole = not swaps.framed and (len(labels) == len(found) or len(found) == 2)
    pulls = (result.classes[names[label]].estimates["excess"] for label in labels)
    aurocs = sorted((found[label].auroc for label in labels), key=lambda auroc: auroc.low or 0)
    told = "the classes apart" if whole else f"{CLASSES} from the other classes"
    bar = offers.PLAIN if details.framed else _PLAIN
    return [
        Cause(
            "relies" if used else "offered",
            details.sentence(None if whole else CLASSES, bool(used)),
            [] if whole else labels,
            evidence=details.evidence(
                told, offers.in_words(aurocs[0]), _gives_every_class_away(found)
            ),
            pull=max(pulls, key=lambda pull: pull.value or 0),
            equaliser=Equaliser(*swaps.equaliser(), "each image gets another image's edge"),
            retested_by=swaps.framing(labels[0]) if framed and len(labels) == 1 else None,
            breadth=3,
            mixed=not framed,
            vague=not framed,
            faint=not used and not offers.surely_above(aurocs[-1], bar),
        )
    ]

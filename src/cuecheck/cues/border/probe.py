"""The `border` probe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.border import view
from cuecheck.cues.border.edits import MEASURES, THICK, Swaps, border
from cuecheck.cues.border.offer import Offer, border_offers
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import donors, effort, offers, paired
from cuecheck.probing.causes import CLASSES, CausalFinding, Cause, Equaliser, flagged
from cuecheck.probing.effort import Thorough
from cuecheck.probing.masks import Masked
from cuecheck.probing.paired import as_bytes, examples
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding, Ruling
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.rules import Rule

_READ_A_CLASS, _MOST_READ = 100, 3000
_FIRST_LOOK = 24
_SHOWN = 5
_MOST_PARTLY, _STRONG = 3, 0.4  # a number of classes, and a pull
_PLAIN = 0.95  # the AUROC that sound data seldom passes, though its objects reach the edge
_COLUMNS = ("id", "label", "unit", "clean", "edited", "control", "target", "own")


@register("border", revision=1)
@dataclass(frozen=True)
class BorderProbe(Planned):
    """Checks whether the edge of an image gives its class away, and whether the model uses that.

    Tags, rulers, frames and scenery lie near the edge. First, a learner sees only the outer
    sixteenth of each image. If that gives a class away, other images get the outer eighth of an
    image of that class. The control is the edge of another image of their own class.
    """

    allowed_by: ClassVar[tuple[str, ...]] = ("background",)

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The excess pull above which a class relies.")
    ] = 0.1
    offered: Annotated[
        float, Field(ge=0.5, lt=1, description="The AUROC above which a border gives a class away.")
    ] = 0.9
    other_images: Annotated[
        int,
        Field(ge=10, description="Most images that get a class's border, unless fewer settle it."),
    ] = 200
    thorough: Thorough = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if len(paired.present(data.table)) < 2:
            raise UnmetNeedError(
                f"{data.source} has one class, and its border is set against the others'. "
                "Add a class."
            )
        probe = replace(self, thorough=effort.is_thorough(self.thorough, model))
        read = _sample(data, run)
        # A test set may be balanced on purpose, and then only the training images show the offer.
        pool = donors.Lenders(None) if data.is_edited else donors.lenders(None, read, run, Masked)
        cost = Cost(forward_images=len(read) + min(len(data), 6 * _FIRST_LOOK))
        inputs = {} if pool.data is None else {"training": pool.data.fingerprint()}
        return Job(probe, cost, partial(probe._find, model, data, run, read, pool.data), inputs)

    def _offered(self, found: Mapping[int, Offer], read: ImageSet) -> list[int]:
        judged = sorted(found.keys() - offers.lacking(read.table).keys())
        return [c for c in judged if found[c].framed or offers.above(found[c].auroc, self.offered)]

    def _rule(self, found: Mapping[int, Offer]) -> Rule:
        """Any border moves a model's scores a little, since objects reach it.

        So scores count beside answers only where the border gives every image away, as it does
        when the classes come from different sources. A model can then be too sure to be pulled.
        """
        measures = ["excess", *["margin_share"] * _tells_all(found)]
        above = dict.fromkeys(measures, self.tolerance)
        return Rule(above=above, takes="any", clear_below=2.5 * self.tolerance)

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, read: ImageSet, training: ImageSet | None
    ) -> Finding:
        found, lenders = border_offers(model, read, run), data
        if training is not None and not self._offered(found, read):
            theirs = border_offers(model, training, run)
            if self._offered(theirs, training):
                found, read, lenders = theirs, training, training
        offered = self._offered(found, read)
        if 2 * sum(offer.fills_frame for offer in found.values()) <= len(found):
            filling = []
        elif (filling := [c for c in offered if found[c].fills_frame]) and filling == offered:
            raise UnmetNeedError(
                "The subject fills the frame: the edge of these images looks like their middle, "
                "so it is part of the object."
            )
        offered = [label for label in offered if label not in filling]
        swaps = Swaps(model, data, lenders, run, [c for c in offered if found[c].framed])
        rule, short = self._rule(found), offers.lacking(read.table)
        tested = [c for c in found if c not in short] if self.thorough else offered
        tables = {c: self._tested(swaps, c, rule, rule.level(len(tested))) for c in tested}
        partly = {c: found[c] for c in found if c not in (*offered, *filling, *short)}
        strong = self._pulling_anyway(swaps, partly, tables)
        tables, offered = tables | strong, [*offered, *strong]
        shares = {c: MEASURES["margin_share"].estimate(tables[c]).value or 0 for c in offered}
        top = max(offered, key=shares.__getitem__, default=None)
        names, sizes = data.class_names, np.bincount(data.table["label"])
        for label in found.keys() - {*offered, *short}:
            if more := offers.to_settle(found[label].auroc, self.offered, int(sizes[label])):
                short[label] = more
        details = view.BorderDetails(
            offers={names[label]: offer.auroc for label, offer in found.items()},
            offered=[names[label] for label in offered],
            filling=[names[label] for label in filling],
            from_training=lenders is not data,
            pictured=None if top is None else names[top],
            framed=top in swaps.framed,
            parts=swaps.located(top) if top is not None and shares[top] > self.tolerance else {},
            too_small=len(short),
        )
        nothing = {name: np.zeros(0, int) for name in (*_COLUMNS, "edited_share", "control_share")}
        return CausalFinding(
            cue="border",
            table=Table(joined(list(tables.values())) if tables else nothing),
            measures=MEASURES,
            rule=rule,
            class_column="target",
            judged_on_others=True,
            rulings={
                c: Ruling("inconclusive" if c in short else "clear", int(sizes[c]), short.get(c))
                for c in found
                if c not in offered
            },
            exhibits={} if top is None else {EXAMPLES: _pictures(swaps, top, read, found[top])},
            details=details.model_dump(),
            causes=partial(_causes, swaps, found, offered, details),
        )

    def _pulling_anyway(
        self, swaps: Swaps, found: Mapping[int, Offer], known: Mapping[int, Table]
    ) -> dict[int, Table]:
        """Classes that the border gives away only in part, but that pull as no object's edge does.

        That is how a cue on only some of a class's images looks.
        """
        telling = [
            c
            for c, o in found.items()
            if offers.above(o.auroc, offers.PRESENT) and not o.fills_frame
        ]
        telling = sorted(telling, key=lambda c: -(found[c].auroc.low or 0))[:_MOST_PARTLY]
        rule, strong = Rule(above={"excess": max(_STRONG, self.tolerance)}), {}
        for label in telling:
            table = known.get(label) or swaps.outcomes(label, 1.0, swaps.hosts(label, _FIRST_LOOK))
            if (MEASURES["excess"].estimate(table).value or 0) > _STRONG:
                table = known.get(label) or self._tested(
                    swaps, label, rule, rule.level(len(telling))
                )
                excess = MEASURES["excess"].estimate(table, rule.level(len(telling)))
                if rule.verdict({"excess": excess}) == "relies":
                    strong[label] = table
        return strong

    def _tested(self, swaps: Swaps, label: int, rule: Rule, level: float) -> Table:
        hosts = swaps.hosts(label, self.other_images)
        looks = [hosts] if self.thorough else np.split(hosts, _FIRST_LOOK * 2 ** np.arange(3))
        outcomes = partial(swaps.outcomes, label, swaps.distance(label))
        return effort.until_settled(looks, outcomes, MEASURES, rule, level)


def _tells_all(found: Mapping[int, Offer]) -> bool:
    return all(offers.above(o.auroc, _PLAIN) and not o.framed for o in found.values())


def _sample(data: ImageSet, run: Run) -> ImageSet:
    classes = len(paired.present(data.table))
    most = max(min(_READ_A_CLASS * classes, _MOST_READ), 2 * offers.FEWEST_UNITS * classes)
    return data.select(paired.sampled(data, most, run, "border"))


def _pictures(swaps: Swaps, label: int, read: ImageSet, offer: Offer) -> Arrays:
    rows, spec = swaps.hosts(label, 3), swaps.model.spec
    edits = {"clean": None, **swaps.edits(rows, label)}
    shown = examples(swaps.model, swaps.data.select(rows), swaps.run, edits)[EXAMPLES]
    images = read.load(offer.typical[:_SHOWN], spec).images
    dimmed = torch.where(border(spec.shape, THICK), images, 0.4 + 0.2 * images)
    return {**shown, "borders": as_bytes(dimmed)}


def _causes(
    swaps: Swaps,
    found: Mapping[int, Offer],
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
            evidence=details.evidence(told, offers.in_words(aurocs[0]), _tells_all(found)),
            pull=max(pulls, key=lambda pull: pull.value or 0),
            equaliser=Equaliser(*swaps.at_random(), "each image gets another image's edge"),
            breadth=3,
            mixed=not framed,
            faint=not used and not offers.above(aurocs[-1], bar),
        )
    ]

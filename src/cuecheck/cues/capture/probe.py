"""The `capture` probe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.cues.capture.fitting import Fit, Fitter, Recapture, describe
from cuecheck.cues.capture.view import CaptureDetails, Trace
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import effort, offers, paired
from cuecheck.probing.effort import Lenient, Thorough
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
from cuecheck.stats.measures import Contrast, Measure, Share
from cuecheck.stats.rules import Rule

_LOOKS = (48, 120)  # the numbers of images after which a test may stop early
_SMALLEST = 16  # pixels a side
_MOST_SCALE = 3  # resizing by more leaves nothing of a file's noise or JPEG blocks

# `CONDITION_crossed` says whether the answer is a class that has the trace.
_RATES = {c: Share(column=f"{c}_crossed", equals="yes") for c in ("clean", "edited", "control")}
_MEASURES: dict[str, Measure] = {
    "pull": Contrast(plus=(_RATES["edited"],), minus=(_RATES["clean"],)),
    "control_pull": Contrast(plus=(_RATES["control"],), minus=(_RATES["clean"],)),
    "excess": Contrast(plus=(_RATES["edited"],), minus=(_RATES["control"],)),
    **{f"{name}_rate": rate for name, rate in _RATES.items()},
}


class _Trial(NamedTuple):
    """One fitted edit, its control, and the model's answers under both."""

    fit: Fit
    control: Recapture
    table: Table


@register("capture", revision=1)
@dataclass(frozen=True)
class CaptureProbe(Planned):
    """Checks whether one class came from another camera, scanner or export setting.

    Without the model, it looks for one edit, such as blur or JPEG compression, that makes the other
    images look like that class. It then gives them that edit. The model relies on the difference
    if the edit draws them to the class, and does so more than an unrelated edit of the same size.
    """

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The pull above which a class relies.")
    ] = 0.08
    other_images: Annotated[
        int, Field(ge=10, description="Most images that get each edit, unless fewer settle it.")
    ] = 300
    thorough: Thorough = None
    lenient: Lenient = False

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        require_two_classes(data, "its capture is set against the others'")
        if min(model.spec.shape) < _SMALLEST:
            raise UnmetNeedError(f"It needs images of at least {_SMALLEST} pixels a side.")
        probe = replace(self, thorough=effort.is_thorough(self.thorough, model))
        cost = Cost(forward_images=len(data) // 3 + 2 * min(_LOOKS[0], len(data)))
        return Job(probe, cost, partial(probe._find, model, data, run))

    def _find(self, model: Classifier, data: ImageSet, run: Run) -> Finding:
        scale, short = _file_scale(data, model.spec), offers.small_classes(data.table)

        def work(rows: Index, batch: Batch) -> Arrays:
            return {"described": describe(batch.images, scale)}

        classes, sizes = paired.present(data.table), np.bincount(data.table["label"])
        with run.progress.task("Comparing how classes were captured", len(data)):
            described = run.map(model.spec, data, work, ("capture", scale))["described"]
        fitter = Fitter(data, model.spec, described, scale, run.seed_for("capture"), run)
        judged = [label for label in classes if label not in short]
        tried = fitter.fits(judged) if judged else []
        rule = effort.rule_with_wide_margin({"pull": self.tolerance, "excess": 0})
        clean, level = paired.clean_table(model, data, run), rule.level(len(tried))
        trials = []
        for own in tried:
            if sure := [f for f in own if offers.above(f.auroc, offers.PRESENT, self.lenient)]:
                trials.append(self._first_relied_on(model, fitter, clean, sure, rule, level))
            elif more := offers.images_to_settle(
                own[0].auroc, offers.PRESENT, int(sizes[own[0].label])
            ):
                short[own[0].label] = more
        fits, tables = [trial.fit for trial in trials], [trial.table for trial in trials]
        traces = [
            Trace(
                class_name=data.class_names[fit.label],
                dial=fit.edit.dial,
                level=fit.edit.level,
                control=control.dial,
                reverse=fit.reverse,
                closed=round(fit.closed, 3),
                offer=fit.auroc,
            )
            for fit, control, _ in trials
        ]
        untested = set(classes) - {fit.label for fit in fits}
        exhibits = {}
        for fit, control, _ in trials[:1]:
            edits = {"clean": None, "edited": fit.edit, "control": control}
            exhibits = examples(model, data.select(fit.hosts), run, edits)
        return CausalFinding(
            cue="capture",
            table=Table(joined(tables or [_outcome_table(clean.select([]), {}, 0, False)])),
            measures=_MEASURES,
            rule=rule,
            class_column="target",
            judged_on_others=True,
            rulings=offers.untested_rulings(data.table, sorted(untested), short),
            exhibits=exhibits,
            details=CaptureDetails(traces=traces, too_small=len(short)).model_dump(),
            causes=lambda result: list(_causes(result, data, fits, traces)),
        )

    def _first_relied_on(
        self,
        model: Classifier,
        fitter: Fitter,
        clean: Table,
        fits: list[Fit],
        rule: Rule,
        level: float,
    ) -> _Trial:
        """Tests a class's fits in turn. Returns the first that the model relies on, or the best."""
        data, run, trials = fitter.data, fitter.run, []

        def outcomes(fit: Fit, control: Recapture, rows: Index) -> Table:
            edits = {"edited": fit.edit, "control": control}
            with run.progress.task("Capture", 2 * len(rows)):
                found = run.evaluate(model, data.select(rows), edits)
            answers = {name: own["prediction"] for name, own in found.items()}
            return _outcome_table(clean.select(rows), answers, fit.label, fit.reverse)

        for fit in fits:
            control = fitter.control(fit)
            hosts = balanced_sample(data.table, fit.hosts, self.other_images, fitter.seed)
            looks = [hosts] if self.thorough else np.split(hosts, _LOOKS)
            tested = partial(outcomes, fit, control)
            table = effort.until_settled(looks, tested, _MEASURES, rule, level)
            trials.append(_Trial(fit, control, table))
            if effort.verdict_of(table, _MEASURES, rule, level) == "relies":
                return trials[-1]
        return trials[0]


def _file_scale(data: ImageSet, spec: InputSpec) -> float:
    """How many pixels of a usual file make one of the model's."""
    sides = np.minimum(data.table["height"] / spec.shape[0], data.table["width"] / spec.shape[1])
    scale = float(np.median(sides)) * spec.crop
    return 1.0 if math.isclose(scale, 1, rel_tol=0.02) else min(max(scale, 0.5), _MOST_SCALE)


def _outcome_table(clean: Table, answers: Arrays, label: int, reverse: bool) -> Table:
    """The answers under each condition, and whether each names a class that has the trace."""
    known = {name: clean[name] for name in ("id", "label", "unit", "clean")}
    known |= {name: answers.get(name, clean["clean"]) for name in ("edited", "control")}
    crossed = {f"{name}_crossed": (known[name] == label) != reverse for name in _RATES}
    count = clean.row_count
    return Table({**known, **crossed, "target": np.full(count, label), "yes": np.ones(count, bool)})


def _causes(
    result: ProbeResult, data: ImageSet, fits: Sequence[Fit], traces: Sequence[Trace]
) -> Iterator[Cause]:
    for fit, trace in zip(fits, traces, strict=True):
        judgement = result.classes[trace.class_name]
        relies = judgement.verdict == "relies"
        lacking = ~fit.holders
        lacking[fit.hosts] = True
        whose = "its own images" if fit.reverse else "the other images"
        yield Cause(
            "relies" if relies else "offered",
            trace.sentence(CLASSES, relies),
            [fit.label],
            trace.words.kind,
            f"That difference alone tells {CLASSES} from the other classes "
            f"{offers.in_words(fit.auroc)}.",
            judgement.estimates["pull"],
            Equaliser(fit.edit, data.select(lacking), f"{whose} are {trace.words.made} too"),
            holders=data.table["id"][fit.holders],
            breadth=1,
            faint=not relies and not offers.surely_above(fit.auroc, offers.PLAIN),
        )

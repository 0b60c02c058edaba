"""The `replication` probe: what a model's last features hold, and whether a new head can use it."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.cues.simplicity.view import FeatureCount, FeatureCounts, HeadFix, ReplicationDetails
from cuecheck.data.groups import attributes_of, combinations, complete, groups_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, balanced_sample, scramble
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.features import body_of, outputs
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop, Share, Spread, Worst

_NAME = "replication"
_PICTURED = 6

Floats = NDArray[np.float64]

NEITHER, DEAD = -1, -2

_ROUNDING = 1e-5  # of a feature's size: what varies less is the noise of 32-bit arithmetic
_MOST_ASSOCIATION = 0.2
_MOST_BY_CHANCE = 0.25

REFIT = "refit"  # the column of the new head's answers; with :NAME, of those for an attribute

_LEANING, _RULED_OUT = 0.05, 0.25  # spreads of accuracy within a class
_MOST, _FEW = 0.5, 0.25  # shares of the errors removed


@register(_NAME, revision=1)
@dataclass(frozen=True)
class ReplicationProbe(Planned):
    """Tests whether retraining only the model's last layer would remove a shortcut.

    A network may hold many internal features for a simple cue and few for the real signs of the
    class, so that its last layer ignores those signs. The probe counts the features of each kind.
    It then fits a new last layer on images in which the cue says nothing about the class.
    """

    quick: ClassVar[bool] = False
    why_not_default: ClassVar[str] = "It plans a fix for a known attribute"
    specialised: ClassVar[bool] = True

    attributes: Annotated[
        tuple[str, ...], Field(description="Those to set against the class. Default: all.")
    ] = ()
    images: Annotated[int, Field(ge=20, description="The most to use, spread over groups.")] = 4000
    threshold: Annotated[
        float, Field(gt=0, le=1, description="The least correlation at which a feature counts.")
    ] = 0.5
    folds: Annotated[int, Field(ge=2, le=20, description="Of the cross-validation.")] = 5

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        body = body_of(model)
        names, notes = _separable(data, attributes_of(data, self.attributes))
        known = np.flatnonzero(complete(data, names))
        if blank := len(data) - len(known):
            notes.append(f"Left out {counted(blank, 'image')} with a blank attribute.")
        if len(known) > self.images:
            notes.append(f"Uses {self.images:,} images; {_NAME}.images sets that.")
        by_group = data.table.with_columns(label=groups_of(data, names))
        rows = balanced_sample(by_group, known, self.images, run.seed_for(_NAME, "sample"))
        part = data.select(np.sort(rows)).without_masks()
        self._check(part, names)
        values = [(data.attribute_values[name], data.table[ATTRIBUTE + name]) for name in names]
        settled = replace(self, attributes=names)
        return Job(
            settled,
            Cost(forward_images=2 * len(part)),
            partial(settled._find, model, body, part, run),
            inputs={"attributes": fingerprint(values)},
            notes=notes,
        )

    def _check(self, part: ImageSet, names: Sequence[str]) -> None:
        classes = part.table.split("label") if len(part) else {}
        if len(classes) < 2:
            raise UnmetNeedError(
                f"It needs two classes with values for {listing(names)}, and {part.source} has "
                f"{len(classes)}. Add images, or fill in the blank cells."
            )
        for label, rows in classes.items():
            if (units := len(np.unique(rows["unit"]))) < self.folds:
                raise UnmetNeedError(
                    f"It has {counted(units, 'separate image')} of the class "
                    f"'{part.class_names[label]}', too few for {self.folds} folds. Add some, "
                    f"raise {_NAME}.images, or lower {_NAME}.folds."
                )
        for name in (name for name in names if not _varies_within_a_class(part, name)):
            raise UnmetNeedError(
                f"Among the images that have all of {listing(names)}, no class has two values of "
                f"'{name}'. Choose fewer with --set {_NAME}.attributes=NAME."
            )

    def _find(self, model: Classifier, body: Classifier, data: ImageSet, run: Run) -> Finding:
        names, present = self.attributes, np.array(paired.present(data.table))
        with run.progress.task("Reading features", 2 * len(data)):
            features = outputs(body, data, run).astype(np.float64)
            logits = outputs(model, data, run)[:, present].astype(np.float64)
        keys = ["label", *(ATTRIBUTE + name for name in names)]
        groups, units = groups_of(data, names), data.table["unit"]
        weights = balancing(groups)
        standard = standardised(features, weights)

        folds = deal_folds(units, groups, self.folds, run.seed_for(_NAME, "folds"))
        columns = [REFIT, *(f"{REFIT}:{name}" for name in names)]
        answers = {
            column: held_out_answers(standard, data.table[key], groups, folds)
            for column, key in zip(columns, keys, strict=True)
        }
        table = Table({key: data.table[key] for key in ("id", "unit", *keys)}).with_columns(
            group=groups, fold=folds, own_head=present[logits.argmax(1)], **answers
        )
        measures, spreads = refit_measures(names), accuracy_spreads(table, names)
        head_fix = head_fix_of(spreads, measures["errors_removed"].estimate(table))

        factors = [combinations(data.table[key]) for key in keys]
        titles = ["the class", *(f"'{name}'" for name in names)]
        exhibits = paired.examples(model, data, run, {"clean": None}, _PICTURED)
        counts, warnings = None, []
        if obstacle := why_not_counted(factors, titles, weights, units):
            warnings.append(f"The features were not counted. {obstacle}")
        else:
            exhibits["features"] = self._correlations(standard, logits, factors, weights)
            counts = _counts(names, exhibits["features"])
        size = effective_size(weights, units)
        if head_fix in ("helps", "fails") and size < features.shape[1]:
            warnings.append(
                f"The new head had the worth of {size:,.0f} images to weigh "
                f"{features.shape[1]:,} features, so it may do better with more."
            )
        return Finding(
            cue=_NAME,
            table=table,
            measures=measures,
            rule=None,
            exhibits=exhibits,
            warnings=warnings,
            details=ReplicationDetails(
                attributes=list(names),
                images=len(data),
                features=features.shape[1],
                threshold=self.threshold,
                folds=self.folds,
                counts=counts,
                leans_on=leaned_on(spreads),
                head_fix=head_fix,
            ).model_dump(),
        )

    def _correlations(
        self, standard: Floats, logits: Floats, factors: Sequence[Index], weights: Floats
    ) -> Arrays:
        ratios = np.stack([correlation_ratios(standard, f, weights) for f in factors])
        return {
            "correlations": ratios,
            "output_correlations": output_correlations(standard, logits, weights),
            "follows": assigned(standard, ratios, self.threshold),
        }


def _varies_within_a_class(data: ImageSet, name: str) -> bool:
    labels, codes = (data.table[key][complete(data, [name])] for key in ("label", ATTRIBUTE + name))
    return len(set(zip(labels.tolist(), codes.tolist(), strict=True))) > len(set(labels.tolist()))


def _separable(data: ImageSet, names: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Keeps the attributes that vary within some class, and notes any that do not."""
    bound = [name for name in names if not _varies_within_a_class(data, name)]
    reason = (
        f"No class has two values of {listing(bound)}, so features that follow that cannot be "
        "told from those that follow the class. Add images that break the link."
    )
    if len(bound) == len(names):
        raise UnmetNeedError(reason)
    return tuple(name for name in names if name not in bound), [reason] if bound else []


def _counts(names: Sequence[str], found: Arrays) -> FeatureCounts:
    def group(code: int) -> FeatureCount:
        own = found["output_correlations"][found["follows"] == code]
        mean = round(float(own.mean()), 4) if len(own) and code != DEAD else None
        return FeatureCount(features=len(own), output_correlation=mean)

    return FeatureCounts(
        label=group(0),
        attributes={name: group(code) for code, name in enumerate(names, 1)},
        neither=group(NEITHER),
        dead=group(DEAD),
    )


def balancing(groups: Index) -> Floats:
    """Weights the rows so that every group counts the same."""
    weights = 1 / np.bincount(groups)[groups]
    return np.asarray(weights / weights.sum())


def standardised(values: NDArray[Any], weights: Floats) -> Floats:
    """Scales each column to mean 0 and variance 1, or to all zeros if it is constant."""
    centred = values - weights @ values
    spread = np.sqrt(weights @ centred**2)
    alive = spread > _ROUNDING * np.abs(values).max(0)
    return np.asarray(centred / np.where(alive, spread, np.inf))


def correlation_ratios(standard: Floats, factor: Index, weights: Floats) -> Floats:
    """Returns each column's correlation ratio with `factor`: |Pearson's r| for two values."""
    sums = np.zeros((factor.max() + 1, standard.shape[1]))
    np.add.at(sums, factor, weights[:, None] * standard)
    return np.asarray(np.sqrt((sums**2 / np.bincount(factor, weights)[:, None]).sum(0)))


def output_correlations(standard: Floats, logits: NDArray[Any], weights: Floats) -> Floats:
    """Returns each column's strongest correlation with any class's centred logit."""
    outputs = standardised(logits - logits.mean(1, keepdims=True), weights)
    return np.asarray(np.abs(standard.T @ (weights[:, None] * outputs)).max(1))


def assigned(standard: Floats, ratios: Floats, threshold: float) -> Index:
    """Gives each feature its strongest factor in [factors, features] `ratios`, NEITHER or DEAD."""
    follows = np.where(ratios.max(0) >= threshold, ratios.argmax(0), NEITHER)
    return np.where(standard.any(0), follows, DEAD)


def association(first: Index, second: Index, weights: Floats) -> float:
    """Returns Cramér's V between two factors."""
    joint = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(joint, (first, second), weights)
    expected = np.outer(joint.sum(1), joint.sum(0))
    return math.sqrt(((joint - expected) ** 2 / expected).sum() / (min(joint.shape) - 1))


def effective_size(weights: Floats, units: NDArray[Any]) -> float:
    """Returns Kish's effective sample size, counting the images of one unit as one."""
    return float(1 / (np.bincount(np.unique(units, return_inverse=True)[1], weights) ** 2).sum())


def why_not_counted(
    factors: Sequence[Index], titles: Sequence[str], weights: Floats, units: NDArray[Any]
) -> str | None:
    """Says why counting features would mislead on this data, or returns None."""
    for first, second in itertools.combinations(range(len(factors)), 2):
        if association(factors[first], factors[second], weights) > _MOST_ASSOCIATION:
            return (
                f"No weights make {titles[first]} and {titles[second]} independent, because some "
                "combinations have no image. Add such images, or choose fewer attributes with "
                "replication.attributes."
            )
    size = effective_size(weights, units)
    # Noise has a squared correlation ratio of about (values - 1) / size.
    needed = math.ceil(max(factor.max() for factor in factors) / _MOST_BY_CHANCE**2)
    if round(size) < needed:
        return (
            f"With groups weighted equally, the images are worth {size:,.0f} independent ones, and "
            f"it takes {needed:,} to tell a correlation from chance. Add images to the smallest "
            "groups."
        )
    return None


def deal_folds(units: Index, groups: Index, count: int, seed: int) -> Index:
    """Gives each row a fold. Units are dealt out group by group, so a small group is spread."""
    names, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    order = np.lexsort((scramble(names, seed), groups[first]))
    return np.argsort(order)[unit_of] % count


def held_out_answers(features: Floats, targets: Index, groups: Index, folds: Index) -> Index:
    """Predicts each fold by a logistic regression on the others, with groups weighted equally."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    answers = np.empty_like(targets)
    for fold in np.unique(folds):
        held, rest = folds == fold, folds != fold
        if len(seen := np.unique(targets[rest])) == 1:
            answers[held] = seen[0]
            continue
        with warnings.catch_warnings():  # a head that is nearly fitted still shows what one can do
            warnings.simplefilter("ignore", ConvergenceWarning)
            head = LogisticRegression(max_iter=300).fit(
                features[rest], targets[rest], sample_weight=balancing(groups[rest]) * rest.sum()
            )
        answers[held] = head.predict(features[held])
    return answers


def _right(column: str, equals: str = "label", differs: bool = False) -> Share:
    worse: Literal["higher", "lower"] = "higher" if differs else "lower"
    return Share(column=column, equals=equals, balance="group", differs=differs, worse=worse)


def refit_measures(attributes: Sequence[str]) -> dict[str, Measure]:
    own, refit = _right("own_head"), _right(REFIT)
    return {
        "own_accuracy": own,
        "refit_accuracy": refit,
        "own_worst_group": Worst(share=own, by="group", worse="lower"),
        "refit_worst_group": Worst(share=refit, by="group", worse="lower"),
        "gain": Contrast(plus=(refit,), minus=(own,)),
        "errors_removed": RelativeDrop(
            before=_right("own_head", differs=True), after=_right(REFIT, differs=True)
        ),
        **{f"readable:{n}": _right(f"{REFIT}:{n}", ATTRIBUTE + n) for n in attributes},
    }


def accuracy_spreads(table: Table, attributes: Sequence[str]) -> dict[str, list[Estimate]]:
    """Estimates how far the model's accuracy in each class depends on each attribute."""
    classes = table.split("label").values()
    level = 1 - 0.05 / (len(classes) * len(attributes))
    return {
        name: [
            Spread(share=_right("own_head"), by=ATTRIBUTE + name).estimate(rows, level)
            for rows in classes
        ]
        for name in attributes
    }


def leaned_on(found: Mapping[str, Sequence[Estimate]]) -> list[str]:
    return [name for name, own in found.items() if any((e.low or 0) > _LEANING for e in own)]


def head_fix_of(found: Mapping[str, Sequence[Estimate]], removed: Estimate) -> HeadFix:
    if not leaned_on(found):
        reach = max(estimate.high or 0 for own in found.values() for estimate in own)
        return "unneeded" if reach < _RULED_OUT else "unsettled"
    if removed.low is None or removed.high is None:
        return "unsettled"
    if removed.low >= _MOST:
        return "works"
    if removed.high < _FEW:
        return "fails"
    return "helps" if removed.low > 0 else "unsettled"

"""What a model's last features hold, and whether a new head can use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.groups import attributes_of, combinations, complete, groups_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.evidence import paired
from cuecheck.evidence.features import body_of, outputs
from cuecheck.evidence.pictures import examples
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.replication import counting, prospects, refitting
from cuecheck.probes.replication.counting import Floats
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run

_NAME = "replication"
_PICTURED = 6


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
        weights = counting.balancing(groups)
        standard = counting.standardised(features, weights)

        folds = refitting.deal_folds(units, groups, self.folds, run.seed_for(_NAME, "folds"))
        columns = [prospects.REFIT, *(f"{prospects.REFIT}:{name}" for name in names)]
        answers = {
            column: refitting.held_out_answers(standard, data.table[key], groups, folds)
            for column, key in zip(columns, keys, strict=True)
        }
        table = Table({key: data.table[key] for key in ("id", "unit", *keys)}).with_columns(
            group=groups, fold=folds, own_head=present[logits.argmax(1)], **answers
        )
        measures, spreads = prospects.measures(names), prospects.spreads(table, names)
        prospect = prospects.prospect(spreads, measures["errors_removed"].estimate(table))

        factors = [combinations(data.table[key]) for key in keys]
        titles = ["the class", *(f"'{name}'" for name in names)]
        exhibits = examples(model, data, run, {"clean": None}, _PICTURED)
        counts, warnings = None, []
        if obstacle := counting.obstacle(factors, titles, weights, units):
            warnings.append(f"The features were not counted. {obstacle}")
        else:
            exhibits["features"] = self._correlations(standard, logits, factors, weights)
            counts = _counts(names, exhibits["features"])
        size = counting.effective_size(weights, units)
        if prospect in ("helps", "fails") and size < features.shape[1]:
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
            details={
                "attributes": list(names),
                "images": len(data),
                "features": features.shape[1],
                "threshold": self.threshold,
                "folds": self.folds,
                "counts": counts,
                "leans_on": prospects.leaned_on(spreads),
                "head_fix": prospect,
            },
        )

    def _correlations(
        self, standard: Floats, logits: Floats, factors: Sequence[Index], weights: Floats
    ) -> Arrays:
        ratios = np.stack([counting.correlation_ratios(standard, f, weights) for f in factors])
        return {
            "correlations": ratios,
            "output_correlations": counting.output_correlations(standard, logits, weights),
            "follows": counting.assigned(standard, ratios, self.threshold),
        }


def _varies_within_a_class(data: ImageSet, name: str) -> bool:
    labels, codes = (data.table[key][complete(data, [name])] for key in ("label", ATTRIBUTE + name))
    return len(set(zip(labels.tolist(), codes.tolist(), strict=True))) > len(set(labels.tolist()))


def _separable(data: ImageSet, names: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """The attributes that can be told from the class, and a note of any others."""
    bound = [name for name in names if not _varies_within_a_class(data, name)]
    reason = (
        f"No class has two values of {listing(bound)}, so features that follow that cannot be "
        "told from those that follow the class. Add images that break the link."
    )
    if len(bound) == len(names):
        raise UnmetNeedError(reason)
    return tuple(name for name in names if name not in bound), [reason] if bound else []


def _counts(names: Sequence[str], found: Arrays) -> dict[str, Any]:
    def group(code: int) -> dict[str, Any]:
        own = found["output_correlations"][found["follows"] == code]
        mean = round(float(own.mean()), 4) if len(own) and code != counting.DEAD else None
        return {"features": len(own), "output_correlation": mean}

    return {
        "label": group(0),
        "attributes": {name: group(code) for code, name in enumerate(names, 1)},
        "neither": group(counting.NEITHER),
        "dead": group(counting.DEAD),
    }

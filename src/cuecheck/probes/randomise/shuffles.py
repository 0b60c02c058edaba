"""Who takes a region from whom, and what follows from the answers. Images and vectors share it.

A mixture has one row's region and another row's rest. For the owner of the rest, its region was
shuffled; for the owner of the region, its rest was. So one pass measures both, on the very same
inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.data.splitting import Index, scramble
from cuecheck.evidence import paired
from cuecheck.results.finding import Finding
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import MeanAuroc, Measure, MixedRatio, MixedSum
from cuecheck.stats.rules import Rule

CLEAN = "clean"
CONDITIONS = (CLEAN, "control", "region", "rest")
_MOST_SCORED = 20  # classes whose logits are kept for every row, which bounds the memory
_BINS = 30
_RESTLESS, _SMALL_GAP = 0.2, 0.06  # so many changed answers should cost more than that


@dataclass(frozen=True)
class Shuffles:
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
        """The prediction, and each scored class's log-odds against all other outputs."""
        odds = []
        for output in self.scored.tolist():
            others = logits.clone()
            others[:, output] = -torch.inf
            odds.append(logits[:, output] - others.logsumexp(1))
        found = {name: logits.argmax(1), f"{name} logits": torch.stack(odds, 1)}
        return {key: values.cpu().numpy() for key, values in found.items()}

    def finding(
        self, found: Arrays, region: str, rule: Rule | None, class_names: Sequence[str]
    ) -> Finding:
        """`found` has the `answers` for `clean` and for each of `donors`."""
        table = Table(joined([self._round(found, turn) for turn in range(self.rounds)]))
        notes = []
        if (classes := len(np.unique(table["label"]))) > len(self.scored):
            notes.append(
                f"AUROC and the logits cover {len(self.scored)} of {classes:,} classes, drawn at "
                "random. Accuracy covers all."
            )
        return Finding(
            cue=region,
            table=table,
            measures=self._measures(),
            rule=rule,
            per_class=paired.per_present_class(table, _recalls()),
            details={"region": region, "logits": self._histograms(table, class_names)},
            notes=notes,
            doubts=_doubts(table, region),
        )

    def _round(self, found: Arrays, turn: int) -> Arrays:
        own = np.arange(self.table.row_count)
        donors = self.donors[f"any {turn}"]
        hosts, kin = np.argsort(donors), np.argsort(self.donors[f"same {turn}"])
        columns = {**self.table, "permutation": np.full(len(own), turn)}
        # For each condition: the pass, where in it a row's input is, and the row's partner there.
        for name, (source, rows, partners) in {
            CLEAN: (CLEAN, own, own),
            "control": (f"same {turn}", kin, kin),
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

    def _histograms(self, table: Table, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """How each class's own log-odds are spread over its rows, in bins of one width."""
        charts = []
        for column, label in enumerate(self.scored.tolist()):
            own = table["label"] == label
            odds = {
                name: table[f"{name}_logits"][own, column] for name in (CLEAN, "region", "rest")
            }
            # Symmetric, so that zero is an edge. The outer bins take the few that lie beyond.
            reach = float(f"{np.quantile(np.abs(list(odds.values())), 0.995):.2g}") or 1.0
            shares = {
                name: np.histogram(
                    values.astype(np.float64).clip(-reach, reach), _BINS, (-reach, reach)
                )[0]
                / len(values)
                for name, values in odds.items()
            }
            rounded = {name: values.round(4).tolist() for name, values in shares.items()}
            charts.append({"class": class_names[label], "reach": reach, "shares": rounded})
        return charts


def cycled(groups: Index, draws: np.ndarray) -> Index:
    """A permutation: each row's successor within its group, in the order of `draws`."""
    order = np.lexsort((draws, groups))
    partners = np.empty(len(order), np.int64)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        partners[members] = np.roll(members, -1)
    return partners


def _doubts(table: Table, region: str) -> list[str]:
    """Where the region is already independent of the label, no shuffle can cost accuracy."""
    flips, other_flips = (float(np.mean(table[c] != table[CLEAN])) for c in ("region", "rest"))
    lost = paired.gap(CLEAN, "region").estimate(table).value or 0
    if flips < max(_RESTLESS, other_flips) or lost > _SMALL_GAP:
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


def _recalls() -> dict[str, Measure]:
    return {f"{name}_recall": _accuracy(name, {"own": 1}) for name in CONDITIONS}

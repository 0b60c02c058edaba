"""The `attacks` probe."""

import importlib.util
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.core.need import Need
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.pictures import examples
from cuecheck.interventions.base import Intervention
from cuecheck.learned.attacks import AutoAttack, Epsilon, Fgsm, Pgd, RandomSigns, RandomSquares
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Measure

_SURVIVORS_CHECKED = 48
_SUSPICIOUS = 0.1  # of the images that PGD left standing
_MEND = "The robust accuracy is then too high. Try attacks.autoattack=true."


@register("attacks", revision=1)
@dataclass(frozen=True)
class AttacksProbe(Planned):
    """Changes every pixel slightly, by at most ε, in the direction that harms the model most.

    The FGSM attack does this in one step, and the PGD attack in many. The control is random noise
    of the same strength. An image counts as withstanding an attack only if the model also gets it
    right unchanged.
    """

    needs: ClassVar[frozenset[Need]] = frozenset({Need.GRADIENTS})
    quick: ClassVar[bool] = False

    epsilon: Epsilon = 8 / 255
    steps: Annotated[int, Field(ge=1, description="Steps of PGD.")] = 20
    images: Annotated[int, Field(ge=1, description="Most images to attack.")] = 1000
    autoattack: Annotated[
        bool, Field(description="Also run AutoAttack, which is slow and needs pyautoattack.")
    ] = False

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if self.autoattack and importlib.util.find_spec("pyautoattack") is None:
            raise InputError("attacks.autoattack needs a library. Run: pip install pyautoattack")
        part = data.select(paired.sampled(data, self.images, run, "attacks"))
        # Most models fall within a few steps, and PGD then stops.
        steps = len(part) * (1 + min(self.steps, 4))
        workload = Cost(forward_images=steps + 3 * len(part), backward_images=steps)
        notes = [f"It attacks {len(part):,} of {len(data):,} images, as set by attacks.images."]
        find = partial(self._find, model, data, part, run)
        return Job(self, workload, find, notes=notes if len(part) < len(data) else [])

    def _find(self, model: Classifier, data: ImageSet, part: ImageSet, run: Run) -> Finding:
        edits: dict[str, Intervention] = {
            "control": RandomSigns(self.epsilon),
            "fgsm": Fgsm(model, run, self.epsilon),
            "pgd": Pgd(model, run, self.epsilon, self.steps),
        }
        table = paired.clean_table(model, data, run, part)
        attacks = dict(edits)
        if self.autoattack:
            attacks["autoattack"] = AutoAttack(model, run, self.epsilon)
        with run.progress.task("Attacks", len(part) * (5 + 2 * min(self.steps, 4))):
            found = run.predict_each(model, part, attacks)
            # An attacker may always leave an image as it is.
            wrong = table["clean"] != table["label"]
            answers = {
                n: np.where(wrong, table["clean"], f["prediction"]) for n, f in found.items()
            }
            table = table.with_columns(**answers)
            fooled = [np.where(answers[n] != table["label"], answers[n], -1) for n in attacks]
            worst = np.max(fooled, 0)
            table = table.with_columns(robust=np.where(worst < 0, table["label"], worst))
            signs = self._signs_of_masking(model, part, run, table)
        measures: dict[str, Measure] = paired.scores(table, ("clean", *attacks, "robust"))
        measures |= {f"{name}_gap": paired.gap("clean", name) for name in (*attacks, "robust")}
        return Finding(
            cue="attacks",
            table=table,
            measures=measures,
            rule=None,
            per_class=paired.per_present_class(table, paired.recalls(("clean", *attacks))),
            exhibits=examples(model, part, run, {"clean": None, **edits}),
            details={
                "epsilon": self.epsilon,
                "attacks": list(attacks),
                "images": len(part),
                "masked_gradients": bool(signs),
            },
            warnings=[f"The gradients look masked: {'; '.join(signs)}. {_MEND}"] if signs else [],
        )

    def _signs_of_masking(
        self, model: Classifier, part: ImageSet, run: Run, table: Table
    ) -> list[str]:
        """Weaker attacks that succeed where PGD failed (Athalye et al., 2018)."""
        standing = table["pgd"] == table["label"]
        if not standing.any():
            return []
        survivors = part.select(standing)
        survivors = survivors.select(paired.sampled(survivors, _SURVIVORS_CHECKED, run, "masking"))
        checks: paired.Edits = {
            "search": RandomSquares(model, run, self.epsilon),
            "unbounded": Pgd(model, run, 1.0, max(self.steps, 20), random_start=False),
        }
        fell = {
            name: found["prediction"] != survivors.table["label"]
            for name, found in run.predict_each(model, survivors, checks).items()
        }
        left = "that PGD left standing"
        tests = {
            f"FGSM fools the model on {{}} {left}": (table["fgsm"] != table["label"])[standing],
            f"random noise fools it on {{}} {left}": (table["control"] != table["label"])[standing],
            f"a search without gradients fools it on {{}} {left}": fell["search"],
            "{} withstand PGD with no limit on the change": ~fell["unbounded"],
        }
        return [
            text.format(f"{hits.sum()} of {counted(len(hits), 'image')}")
            for text, hits in tests.items()
            if hits.sum() >= max(3, _SUSPICIOUS * len(hits))
        ]

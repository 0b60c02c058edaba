"""The `attacks` probe, and its L∞ attacks. Each is an edit that needs the model."""

import importlib.util
import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.cues.robustness.view import AttacksDetails
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit, generators
from cuecheck.engine.devices import forked_generators
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.probing import paired
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import Measure
from cuecheck.training.adversarial import Epsilon, log_odds_against, within

_AUTOATTACK_TARGETS = 9

_SURVIVORS_CHECKED = 48
_SUSPICIOUS = 0.1  # of the images that PGD left standing
_MEND = "The robust accuracy is then too high. Try attacks.autoattack=true."


def _noise(images: Tensor, seeds: Tensor) -> Tensor:
    """Draws uniform noise from −1 to 1 for each image."""
    draws = [draw.random(images.shape[1:], dtype=np.float32) for draw in generators(seeds)]
    return 2 * torch.from_numpy(np.stack(draws)).to(images.device) - 1


@dataclass(frozen=True)
class RandomSigns:
    """Moves every pixel by ε at random: the control for an attack of that size."""

    cue: ClassVar[str] = "attacks"
    epsilon: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        signs = _noise(batch.images, seeds).sign()
        return batch.with_images((batch.images + self.epsilon * signs).clamp(0, 1))


@dataclass(frozen=True)
class _Attack:
    cue: ClassVar[str] = "attacks"
    model: Classifier = field(compare=False)  # the cache's key has the model already
    run: Run = field(compare=False)
    epsilon: float

    def _ascent(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the signs of the loss's gradient, and which images the model gets right."""
        right = torch.zeros_like(labels, dtype=torch.bool)

        def loss(logits: Tensor, rows: slice) -> Tensor:
            right[rows] = logits.argmax(1) == labels[rows]
            return log_odds_against(logits, labels[rows])

        return self.run.gradient(self.model, images, loss)[1].sign(), right


@dataclass(frozen=True)
class Fgsm(_Attack):
    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        signs, _ = self._ascent(batch.images, batch.labels)
        return batch.with_images((batch.images + self.epsilon * signs).clamp(0, 1))


@dataclass(frozen=True)
class Pgd(_Attack):
    """Projected gradient descent in steps of ε/4, which stops once an image is misclassified."""

    steps: int = 20
    random_start: bool = True

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images
        start = self.epsilon * _noise(images, seeds) if self.random_start else 0
        attacked = (images + start).clamp(0, 1)
        standing = torch.arange(len(images), device=images.device)
        for _ in range(self.steps):
            signs, right = self._ascent(attacked[standing], batch.labels[standing])
            if not len(standing := standing[right]):
                break
            moved = attacked[standing] + self.epsilon / 4 * signs[right]
            attacked[standing] = within(moved, images[standing], self.epsilon)
        return batch.with_images(attacked)


@dataclass(frozen=True)
class RandomSquares(_Attack):
    """A short form of the Square attack (Andriushchenko et al., 2020), which needs no gradient."""

    queries: int = 100

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images, generators(seeds)
        height, width = images.shape[2:]
        stripes = np.stack([draw.choice([-1.0, 1.0], (3, 1, width)) for draw in draws])
        best = within(
            images + self.epsilon * torch.from_numpy(stripes).to(images), images, self.epsilon
        )
        record = log_odds_against(self.run.logits(self.model, best), batch.labels)
        for query in range(1, self.queries):
            side = max(round(min(height, width) * 0.7 * 0.2 ** (query / self.queries)), 1)
            change = best - images
            for square, draw in zip(change, draws, strict=True):
                top, left = draw.integers([height - side + 1, width - side + 1]).tolist()
                signs = torch.from_numpy(draw.choice([-1.0, 1.0], (3, 1, 1))).to(images)
                square[:, top : top + side, left : left + side] = self.epsilon * signs
            tried = within(images + change, images, self.epsilon)
            found = log_odds_against(self.run.logits(self.model, tried), batch.labels)
            best = torch.where((found > record)[:, None, None, None], tried, best)
            record = torch.maximum(found, record)
        return batch.with_images(best)


@dataclass(frozen=True)
class AutoAttack(_Attack):
    """Croce and Hein's standard suite, by pyautoattack. Its draws depend on the batch."""

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        import pyautoattack

        outputs, device = self.model.outputs, batch.images.device
        suite = pyautoattack.AutoAttack(
            lambda images: self.run.traced_logits(self.model, images),
            # Targeted APGD's loss reads the fourth highest logit.
            attacks=["apgd-ce", *(["apgd-t"] if outputs >= 4 else []), "fab-t", "square"],
            version="custom",
            eps=self.epsilon,
            seed=int(seeds[0]) % 2**31,
            device=device,
        )
        suite.apgd.n_restarts = suite.fab.n_restarts = 1
        targets = min(_AUTOATTACK_TARGETS, outputs - 1)
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = targets
        suite.logger.setLevel(logging.ERROR)  # it would repeat its advice for every batch
        with forked_generators(device):
            attacked, _ = suite.run_standard_evaluation(
                batch.images.contiguous(), batch.labels, batch_size=len(batch.labels)
            )
        return batch.with_images(attacked.detach())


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
    is_attack: ClassVar[bool] = True  # training under attack removes what it measures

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
        edits: dict[str, Edit] = {
            "control": RandomSigns(self.epsilon),
            "fgsm": Fgsm(model, run, self.epsilon),
            "pgd": Pgd(model, run, self.epsilon, self.steps),
        }
        table = paired.clean_table(model, data, run, part)
        attacks = dict(edits)
        if self.autoattack:
            attacks["autoattack"] = AutoAttack(model, run, self.epsilon)
        with run.progress.task("Attacks", len(part) * (5 + 2 * min(self.steps, 4))):
            found = run.evaluate(model, part, attacks)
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
            exhibits=paired.examples(model, part, run, {"clean": None, **edits}),
            details=AttacksDetails(
                epsilon=self.epsilon,
                attacks=list(attacks),
                images=len(part),
                masked_gradients=bool(signs),
            ).model_dump(),
            warnings=[f"The gradients look masked: {'; '.join(signs)}. {_MEND}"] if signs else [],
        )

    def _signs_of_masking(
        self, model: Classifier, part: ImageSet, run: Run, table: Table
    ) -> list[str]:
        """Lists signs of masked gradients: weaker attacks that beat PGD (Athalye et al., 2018)."""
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
            for name, found in run.evaluate(model, survivors, checks).items()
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

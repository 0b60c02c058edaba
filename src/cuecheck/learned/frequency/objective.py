"""The images and the loss that our two searches, with and without gradients, share."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.learned.frequency.recipes import random_views, recipe_for
from cuecheck.learned.frequency.task import Found, Goal, SearchTask, foreign
from cuecheck.runtime.resuming import Waypoints


class Role(IntEnum):
    OWN = 0  # an image of the class, filtered: it should be predicted as the target
    OTHER = 1  # an image of another class, filtered: it should not
    REMOVED = 2  # an image of the class without the mask's frequencies: it should not


def roles_of(task: SearchTask, goal: Goal) -> Tensor:
    """The images that one step spends on one class."""
    own, others = (3, 1) if recipe_for(task.grid, goal).gentle else (2, 2)
    roles = [Role.OWN] * own + [Role.OTHER] * others * goal.spare_others
    return torch.tensor(roles + [Role.REMOVED] * goal.necessary)


class ClassProblem:
    """One class's images, with a generator of its own so that no other class changes its draws."""

    def __init__(self, task: SearchTask, goal: Goal, label: int, trial: int) -> None:
        self.task, self.recipe = task, recipe_for(task.grid, goal)
        self.target = task.wrong_labels[label] if goal.wrong_label else label
        self.generator = task.run.generator("frequency search", vars(goal), label, trial)
        self.own = task.spectra(task.rows_of(label))
        self.others = torch.from_numpy(np.flatnonzero(foreign(task.pool[1], label, self.target)))

    def draw(self, roles: Tensor) -> Tensor:
        """An image for each role, going through them all before any comes again."""
        picks = torch.empty_like(roles)
        for role in Role:
            among = self.others if role == Role.OTHER else torch.arange(len(self.own))
            count = int((roles == role).sum())
            rounds = range(count // len(among) + 1)
            order = torch.cat(
                [torch.randperm(len(among), generator=self.generator) for _ in rounds]
            )
            picks[roles == role] = among[order[:count]]
        return picks

    def spectra(self, roles: Tensor, picks: Tensor) -> Tensor:
        pairs = zip(roles.tolist(), picks.tolist(), strict=True)
        pool, fourier = self.task.pool[0], self.task.fourier
        spectra = torch.stack([(pool if role == Role.OTHER else self.own)[i] for role, i in pairs])
        if not self.recipe.gentle:
            return spectra
        return fourier.spectra(random_views(fourier.images(spectra), self.generator))

    def prior(self) -> Tensor:
        """[P] starting scores: low frequencies, and those in which the class's images stand out.

        The second part points out a few stripes among the 25,000 pairs at 224 px, where the
        gentle recipe's cropped views would hide them.
        """
        others = self.task.pool_power[self.others]
        own = self.task.log_power(self.own)
        excess = (own.mean(0) - others.mean(0)) / (others.std(0, correction=0) + 0.1)
        chance = 4 * (1 / len(own) + 1 / len(others)) ** 0.5
        peaks = (excess - excess.median() - max(chance, 0.5)).clamp(0, 1)
        return 2 * (peaks - self.task.grid.radius)


def draws_of(problems: Sequence[ClassProblem]) -> Arrays:
    """Where their generators stand, for a checkpoint."""
    return {"draws": np.stack([problem.generator.get_state().numpy() for problem in problems])}


def restore_draws(problems: Sequence[ClassProblem], saved: Arrays) -> None:
    for problem, state in zip(problems, saved["draws"], strict=True):
        problem.generator.set_state(torch.tensor(state))


def gains(task: SearchTask, masks: Tensor, roles: Tensor) -> Tensor:
    """The filter for each image, from [..., P] masks and matching [...] roles."""
    rest = torch.where(task.grid.radius.to(masks.device) == 0, 1.0, 1 - masks)
    return task.grid.gain(torch.where((roles == Role.REMOVED)[..., None], rest, masks))


def losses(task: SearchTask, goal: Goal, logits: Tensor, targets: Tensor, roles: Tensor) -> Tensor:
    """One loss for each image.

    The paper's objective is the cross-entropy. Ours is a smooth count of errors: it gives up on
    hopeless images, which otherwise drag the mask towards predicting the class for everything.
    """
    if not goal.spare_others:
        return functional.cross_entropy(logits, targets, reduction="none")
    # In the model's own typical margin, so that the scale of its logits changes nothing.
    scaled = logits * (10 / task.typical_margin)
    rivals = scaled.scatter(1, targets[:, None], -torch.inf)
    margin = scaled.gather(1, targets[:, None])[:, 0] - rivals.logsumexp(1)
    return (torch.where(roles == Role.OWN, -margin, margin) / 4).sigmoid()


def search_in_groups(
    task: SearchTask,
    goal: Goal,
    trial: int,
    group_size: int,
    optimise: Callable[[Sequence[ClassProblem], Waypoints], tuple[Tensor, Tensor]],
    key: object,
) -> Found:
    """`optimise` gives scores [C, P] and a curve [C, steps]. Each group is cached as it ends."""
    if goal.spare_others:
        _ = task.typical_margin  # cached on its own, so that no group's cost includes it

    def search(number: int) -> Arrays:
        group = task.classes[number * group_size :][:group_size]

        def compute(waypoints: Waypoints) -> Arrays:
            problems = [ClassProblem(task, goal, label, trial) for label in group]
            scores, curve = optimise(problems, waypoints)
            stages = task.grid.nested(scores.cpu(), goal.coverage)
            return {"stages": stages.numpy(), "curve": curve.cpu().numpy()}

        return task.run.remember_steps(task.model, (name, group), compute)

    name = key, task.key, vars(goal), trial
    parts = list(task.run.shared(name, -(-len(task.classes) // group_size), search))
    return Found(
        stages=torch.from_numpy(np.concatenate([part["stages"] for part in parts], axis=1)),
        curve=torch.from_numpy(np.concatenate([part["curve"] for part in parts])),
    )

"""The search for models without gradients.

Each round perturbs the scores patchwise in ± pairs, scores one image on both masks of a pair,
and ridge-regresses the loss differences on the mask differences. The fitted slopes stand in
for the gradient.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.learned.frequency import objective
from cuecheck.learned.frequency.objective import ClassProblem
from cuecheck.learned.frequency.recipes import Level
from cuecheck.learned.frequency.task import Found, Goal, SearchTask
from cuecheck.runtime.resuming import Waypoints

ROUNDS = 12


def surrogate_search(task: SearchTask, goal: Goal, steps: int, trial: int = 0) -> Found:
    optimise = partial(_optimise, task, goal, steps)
    return objective.search_in_groups(task, goal, trial, 1, optimise, ("surrogate", steps))


def surrogate_images(task: SearchTask, goal: Goal, steps: int) -> int:
    """Forward images for one class: about the work of a gradient search of as many steps."""
    return 2 * ROUNDS * len(_round_roles(task, goal, steps))


def _round_roles(task: SearchTask, goal: Goal, steps: int) -> Tensor:
    return objective.roles_of(task, goal).repeat(max(round(1.5 * steps / ROUNDS), 1))


def _optimise(
    task: SearchTask, goal: Goal, steps: int, problems: Sequence[ClassProblem], waypoints: Waypoints
) -> tuple[Tensor, Tensor]:
    (problem,) = problems
    grid, roles = task.grid, _round_roles(task, goal, steps)
    recipe = problem.recipe
    levels = recipe.levels(grid)
    picks = problem.draw(roles.repeat(ROUNDS)).view(ROUNDS, -1)
    scores, curve = problem.prior(), list[Tensor]()
    first, saved = waypoints.resume()
    if saved:
        objective.restore_draws(problems, saved)
        scores, curve = torch.tensor(saved["scores"]), list(torch.tensor(saved["curve"]))

    def state() -> Arrays:
        so_far = {"scores": scores.numpy(), "curve": torch.stack(curve).numpy()}
        return so_far | objective.draws_of(problems)

    for turn in range(first, ROUNDS):
        progress = turn / (ROUNDS - 1)
        fading = 0.5**progress
        draws = [
            torch.randn(len(roles), level.count, generator=problem.generator) for level in levels
        ]
        noise = recipe.noise * fading * _spread(draws, levels)
        coverage = recipe.coverage_at(goal, progress)
        plus, minus = (grid.top(scores + sign * noise, coverage).float() for sign in (1, -1))
        spectra = problem.spectra(roles, picks[turn])
        up, down = (_losses(problem, goal, spectra, masks, roles) for masks in (plus, minus))
        slopes = _slopes(plus - minus, up - down, levels)
        scores = scores - recipe.stride * fading * slopes
        curve.append((up + down).mean() / 2)
        waypoints.passed(turn + 1, state)
    return scores[None], torch.stack(curve)[None]


def _losses(
    problem: ClassProblem, goal: Goal, spectra: Tensor, masks: Tensor, roles: Tensor
) -> Tensor:
    task, roles = problem.task, roles.to(spectra.device)
    images = task.fourier.filtered(spectra, objective.gains(task, masks.to(roles.device), roles))
    targets = torch.full_like(roles, problem.target)
    return objective.losses(task, goal, task.run.logits(task.model, images), targets, roles).cpu()


def _slopes(changes: Tensor, effects: Tensor, levels: Sequence[Level]) -> Tensor:
    """[P] slopes of about unit size, from a ridge regression on each level's group totals."""
    slopes = []
    for level in levels:
        totals = changes.new_zeros(len(changes), level.count).index_add(1, level.group, changes)
        kernel = totals @ totals.T  # the dual form: there are fewer images than groups
        ridge = kernel.diagonal().mean() + 1e-6
        fitted = totals.T @ torch.linalg.solve(kernel + ridge * torch.eye(len(kernel)), effects)
        tried = totals.any(0).sum().clamp_min(1)
        slopes.append(fitted / (fitted.square().sum() / tried + 1e-20).sqrt())
    return _spread(slopes, levels)


def _spread(values: Sequence[Tensor], levels: Sequence[Level]) -> Tensor:
    """From a value for each group of each level, to their scaled sum for each pair."""
    parts = (level.pace * v[..., level.group] for v, level in zip(values, levels, strict=True))
    return torch.stack(list(parts)).sum(0).div(len(levels) ** 0.5)

"""The default search: gradient descent on a soft mask that hardens as it goes.

Each pair's score is a prior plus a learned logit on each of the paper's grids, so that whole
regions move before single frequencies do.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays
from cuecheck.learned.frequency import objective
from cuecheck.learned.frequency.grid import FrequencyGrid
from cuecheck.learned.frequency.objective import ClassProblem, Role
from cuecheck.learned.frequency.recipes import recipe_for
from cuecheck.learned.frequency.task import Found, Goal, SearchTask
from cuecheck.runtime.resuming import Waypoints
from cuecheck.training import checkpoints


def gradient_search(task: SearchTask, goal: Goal, steps: int, trial: int = 0) -> Found:
    group_size = classes_together(task, goal)
    optimise = partial(_optimise, task, goal, steps)
    return objective.search_in_groups(task, goal, trial, group_size, optimise, ("gradient", steps))


def classes_together(task: SearchTask, goal: Goal) -> int:
    """As many as fill a batch. Processes do not change it, so they change no rounding."""
    return max(task.run.batch_size(task.model.spec) // len(objective.roles_of(task, goal)), 1)


def gradient_images(task: SearchTask, goal: Goal, steps: int) -> int:
    """Images for one class, each going forward and backward."""
    return steps * len(objective.roles_of(task, goal))


def _optimise(
    task: SearchTask, goal: Goal, steps: int, problems: Sequence[ClassProblem], waypoints: Waypoints
) -> tuple[Tensor, Tensor]:
    grid, device, recipe = task.grid, task.run.device, recipe_for(task.grid, goal)
    roles = objective.roles_of(task, goal)
    picks = [problem.draw(roles.repeat(steps)).view(steps, -1) for problem in problems]
    all_roles = roles.repeat(len(problems)).to(device)
    targets = torch.tensor([p.target for p in problems], device=device).repeat_interleave(
        len(roles)
    )

    def loss(logits: Tensor, rows: slice) -> Tensor:
        return objective.losses(task, goal, logits, targets[rows], all_roles[rows])

    prior = torch.stack([problem.prior() for problem in problems]).to(device)
    levels = recipe.levels(grid)
    groups = [level.group.to(device) for level in levels]
    logits = nn.ParameterList(prior.new_zeros(len(problems), level.count) for level in levels)

    def scores() -> Tensor:
        parts = zip(levels, logits, groups, strict=True)
        return prior + sum(
            level.pace * logit.index_select(1, group) for level, logit, group in parts
        )

    optimiser = torch.optim.Adam(logits, betas=recipe.betas, eps=1e-12)
    curve: list[Tensor] = []
    first, saved = waypoints.resume()
    if saved:
        checkpoints.restore(saved, logits, [optimiser])
        objective.restore_draws(problems, saved)
        curve += torch.tensor(saved["curve"], device=device)

    def state() -> Arrays:
        so_far = {"curve": torch.stack(curve).cpu().numpy(), **objective.draws_of(problems)}
        return checkpoints.state_of(logits, [optimiser]) | so_far

    for step in range(first, steps):
        progress = step / max(steps - 1, 1)
        rate = recipe.rate * (60 / steps) ** 0.5 * min(1, 2 * (1 - step / steps))
        optimiser.param_groups[0]["lr"] = rate
        drawn = zip(problems, picks, strict=True)
        spectra = torch.cat([problem.spectra(roles, rows[step]) for problem, rows in drawn])
        coverage, temperature = recipe.coverage_at(goal, progress), recipe.temperature_at(progress)
        with torch.enable_grad():
            masks = soft_top(grid, scores(), coverage, temperature).repeat_interleave(len(roles), 0)
            images = task.fourier.filtered(spectra, objective.gains(task, masks, all_roles))
        values, gradient = task.run.gradient(task.model, images, loss)
        (slopes,) = torch.autograd.grad(images, masks, gradient)
        if recipe.gentle:
            slopes = _equal_votes(slopes, masks.detach(), values, all_roles)
        optimiser.zero_grad()
        masks.backward(slopes)
        optimiser.step()
        curve.append(values.view(len(problems), -1).mean(1))
        waypoints.passed(step + 1, state)
    return scores().detach(), torch.stack(curve, 1)


def _equal_votes(slopes: Tensor, masks: Tensor, losses: Tensor, roles: Tensor) -> Tensor:
    """Let no one image steer the mask. Another class's image votes only as far as it is at risk."""
    size = (slopes * (masks * (1 - masks) + 1e-3)).norm(dim=1, keepdim=True)
    votes = torch.where(roles == Role.OTHER, (2 * losses).clamp_max(1), 1.0)
    equal: Tensor = votes[:, None] * slopes / (size + 1e-20)
    return equal


def soft_top(grid: FrequencyGrid, scores: Tensor, coverage: float, temperature: float) -> Tensor:
    """sigmoid((scores − θ) / temperature), with θ such that each row holds `coverage`."""
    bins = grid.bins.to(scores) / grid.bins.sum()
    scaled = scores / temperature
    with torch.no_grad():
        low, high = scaled.amin(1, keepdim=True) - 15, scaled.amax(1, keepdim=True) + 15
        for _ in range(18):
            threshold = (low + high) / 2
            too_many = ((scaled - threshold).sigmoid() @ bins)[:, None] > coverage
            low, high = (
                torch.where(too_many, threshold, low),
                torch.where(too_many, high, threshold),
            )
        kept = (scaled - threshold).sigmoid()
        sway = kept * (1 - kept) * bins + 1e-20
    # θ's own derivative: raising one score lowers the rest.
    shift = (scaled * sway).sum(1, keepdim=True) / sway.sum(1, keepdim=True)
    return torch.sigmoid(scaled - threshold - (shift - shift.detach()))

"""Our two searches for a soft mask: by the model's gradients, and by a surrogate's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import is_small
from cuecheck.cues.frequency.task import FrequencyGrid, Goal, SearchResult, SearchTask, foreign
from cuecheck.engine.resuming import LoopCheckpoints
from cuecheck.training.loop import restore, state_of

ROUNDS = 12


@dataclass(frozen=True)
class Level:
    """Groups of pairs that share one learned logit."""

    group: Tensor  # [P]
    count: int
    pace: float = 1.0  # relative to the recipe's rate


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a search. A `gentle` one suits masks for large images."""

    gentle: bool
    rate: float  # Adam's, for a search of 60 steps
    betas: tuple[float, float]
    temperatures: tuple[float, float]  # of the soft mask, first and last
    noise: float  # the surrogate's perturbations
    stride: float  # the surrogate's steps

    def levels(self, grid: FrequencyGrid) -> list[Level]:
        """Lists the groupings that get logits: the paper's grids, and single pairs."""
        sizes = sorted({*grid.stages, min(grid.shape)})
        if not self.gentle:
            return [Level(*grid.patches(cells)) for cells in sizes]
        directions = [Level(*grid.sectors(4)), Level(*grid.sectors(9)), Level(*grid.axes())]
        return directions + [Level(*grid.patches(cells), pace=0.3) for cells in sizes[2:]]

    def coverage_at(self, goal: Goal, progress: float) -> float:
        """A bold search starts wide, and narrows to the goal over its first 60%."""
        start = goal.coverage if self.gentle else max(0.83 * goal.coverage**0.5, goal.coverage)
        return float(start * (goal.coverage / start) ** min(progress / 0.6, 1))

    def temperature_at(self, progress: float) -> float:
        first, last = self.temperatures
        return float(first * (last / first) ** progress)


BOLD = Recipe(False, rate=0.05, betas=(0.7, 0.99), temperatures=(1, 0.1), noise=0.3, stride=0.15)
# The paper's objective has one term, so its gradients agree enough for long, quick strides.
BRISK = replace(BOLD, rate=0.13, betas=(0.3, 0.8), temperatures=(2, 0.2))
GENTLE = Recipe(
    True, rate=0.012, betas=(0.9, 0.999), temperatures=(0.1, 0.025), noise=0.08, stride=0.015
)


def recipe_for(grid: FrequencyGrid, goal: Goal) -> Recipe:
    large = not is_small(grid.shape)
    if large and not (goal.necessary or goal.wrong_label):
        return GENTLE
    return BOLD if goal.spare_others else BRISK


def random_views(images: Tensor, generator: torch.Generator) -> Tensor:
    """Crops of 45% to 100% of the area, at the full size, half of them mirrored."""
    area, aspect, across, down, mirror = torch.rand(5, len(images), generator=generator)
    side, stretch = (0.45 + 0.55 * area).sqrt(), (4 / 3) ** (aspect - 0.5)
    width, height = (side * stretch).clamp_max(1), (side / stretch).clamp_max(1)
    affine = torch.zeros(len(images), 2, 3)
    affine[:, 0, 0] = torch.where(mirror < 0.5, -width, width)
    affine[:, 0, 2] = (2 * across - 1) * (1 - width)
    affine[:, 1, 1], affine[:, 1, 2] = height, (2 * down - 1) * (1 - height)
    places = functional.affine_grid(
        affine.to(images.device), list(images.shape), align_corners=False
    )
    return functional.grid_sample(images, places, padding_mode="border", align_corners=False)


class Role(IntEnum):
    OWN = 0  # an image of the class, filtered: it should be predicted as the target
    OTHER = 1  # an image of another class, filtered: it should not
    REMOVED = 2  # an image of the class without the mask's frequencies: it should not


def roles_of(task: SearchTask, goal: Goal) -> Tensor:
    """Lists the role of each image that one step spends on one class."""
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


# It returns the classes' scores [C, P] and their loss curves [C, steps].
Optimiser = Callable[[Sequence[ClassProblem], LoopCheckpoints], tuple[Tensor, Tensor]]


def draws_of(problems: Sequence[ClassProblem]) -> Arrays:
    """Saves the state of each class's generator, for a checkpoint."""
    return {"draws": np.stack([problem.generator.get_state().numpy() for problem in problems])}


def restore_draws(problems: Sequence[ClassProblem], saved: Arrays) -> None:
    for problem, state in zip(problems, saved["draws"], strict=True):
        problem.generator.set_state(torch.tensor(state))


def gains(task: SearchTask, masks: Tensor, roles: Tensor) -> Tensor:
    """The filter for each image, from [..., P] masks and matching [...] roles."""
    rest = torch.where(task.grid.radius.to(masks.device) == 0, 1.0, 1 - masks)
    return task.grid.gain(torch.where((roles == Role.REMOVED)[..., None], rest, masks))


def losses(task: SearchTask, goal: Goal, logits: Tensor, targets: Tensor, roles: Tensor) -> Tensor:
    """Returns one loss for each image.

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
    task: SearchTask, goal: Goal, trial: int, group_size: int, optimise: Optimiser, key: object
) -> SearchResult:
    """Searches `group_size` classes at a time, and caches each group as it ends."""
    if goal.spare_others:
        _ = task.typical_margin  # cached on its own, so that no group's cost includes it

    def search(number: int) -> Arrays:
        group = task.classes[number * group_size :][:group_size]

        def compute(checkpoints: LoopCheckpoints) -> Arrays:
            problems = [ClassProblem(task, goal, label, trial) for label in group]
            scores, curve = optimise(problems, checkpoints)
            stages = task.grid.nested(scores.cpu(), goal.coverage)
            return {"stages": stages.numpy(), "curve": curve.cpu().numpy()}

        return task.run.remember_steps(task.model, (name, group), compute)

    name = key, task.key, vars(goal), trial
    parts = list(task.run.shared(name, -(-len(task.classes) // group_size), search))
    return SearchResult(
        stages=torch.from_numpy(np.concatenate([part["stages"] for part in parts], axis=1)),
        curve=torch.from_numpy(np.concatenate([part["curve"] for part in parts])),
    )


def gradient_search(task: SearchTask, goal: Goal, steps: int, trial: int = 0) -> SearchResult:
    """Learns a soft mask for each class by gradient descent through the model."""
    group_size = classes_together(task, goal)
    optimise = partial(_optimise, task, goal, steps)
    return search_in_groups(task, goal, trial, group_size, optimise, ("gradient", steps))


def classes_together(task: SearchTask, goal: Goal) -> int:
    """Counts the classes that fill a batch. It ignores processes, so they change no rounding."""
    return max(task.run.batch_size(task.model.spec) // len(roles_of(task, goal)), 1)


def gradient_images(task: SearchTask, goal: Goal, steps: int) -> int:
    """Counts the images that go forward and backward for one class."""
    return steps * len(roles_of(task, goal))


def _optimise(
    task: SearchTask,
    goal: Goal,
    steps: int,
    problems: Sequence[ClassProblem],
    checkpoints: LoopCheckpoints,
) -> tuple[Tensor, Tensor]:
    grid, device, recipe = task.grid, task.run.device, recipe_for(task.grid, goal)
    roles = roles_of(task, goal)
    picks = [problem.draw(roles.repeat(steps)).view(steps, -1) for problem in problems]
    all_roles = roles.repeat(len(problems)).to(device)
    targets = torch.tensor([p.target for p in problems for _ in roles], device=device)

    def loss(logits: Tensor, rows: slice) -> Tensor:
        return losses(task, goal, logits, targets[rows], all_roles[rows])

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
    first, saved = checkpoints.resume()
    if saved:
        restore(saved, logits, [optimiser])
        restore_draws(problems, saved)
        curve += torch.tensor(saved["curve"], device=device)

    def state() -> Arrays:
        so_far = {"curve": torch.stack(curve).cpu().numpy(), **draws_of(problems)}
        return state_of(logits, [optimiser]) | so_far

    for step in range(first, steps):
        progress = step / max(steps - 1, 1)
        rate = recipe.rate * (60 / steps) ** 0.5 * min(1, 2 * (1 - step / steps))
        optimiser.param_groups[0]["lr"] = rate
        drawn = zip(problems, picks, strict=True)
        spectra = torch.cat([problem.spectra(roles, rows[step]) for problem, rows in drawn])
        coverage, temperature = recipe.coverage_at(goal, progress), recipe.temperature_at(progress)
        with torch.enable_grad():
            masks = soft_top(grid, scores(), coverage, temperature).repeat_interleave(len(roles), 0)
            images = task.fourier.filtered(spectra, gains(task, masks, all_roles))
        values, gradient = task.run.gradient(task.model, images, loss)
        (slopes,) = torch.autograd.grad(images, masks, gradient)
        if recipe.gentle:
            slopes = _equal_votes(slopes, masks.detach(), values, all_roles)
        optimiser.zero_grad()
        masks.backward(slopes)
        optimiser.step()
        curve.append(values.view(len(problems), -1).mean(1))
        checkpoints.passed(step + 1, state)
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
            low = torch.where(too_many, threshold, low)
            high = torch.where(too_many, high, threshold)
        kept = (scaled - threshold).sigmoid()
        sway = kept * (1 - kept) * bins + 1e-20
    # θ's own derivative: raising one score lowers the rest.
    shift = (scaled * sway).sum(1, keepdim=True) / sway.sum(1, keepdim=True)
    return torch.sigmoid(scaled - threshold - (shift - shift.detach()))


def surrogate_search(task: SearchTask, goal: Goal, steps: int, trial: int = 0) -> SearchResult:
    """Learns the masks without gradients, from the effects of random changes to them."""
    optimise = partial(_optimise_surrogate, task, goal, steps)
    return search_in_groups(task, goal, trial, 1, optimise, ("surrogate", steps))


def surrogate_images(task: SearchTask, goal: Goal, steps: int) -> int:
    """Counts the forward images for one class: about the work of as many gradient steps."""
    return 2 * ROUNDS * len(_round_roles(task, goal, steps))


def _round_roles(task: SearchTask, goal: Goal, steps: int) -> Tensor:
    return roles_of(task, goal).repeat(max(round(1.5 * steps / ROUNDS), 1))


def _optimise_surrogate(
    task: SearchTask,
    goal: Goal,
    steps: int,
    problems: Sequence[ClassProblem],
    checkpoints: LoopCheckpoints,
) -> tuple[Tensor, Tensor]:
    (problem,) = problems
    grid, roles = task.grid, _round_roles(task, goal, steps)
    recipe = problem.recipe
    levels = recipe.levels(grid)
    picks = problem.draw(roles.repeat(ROUNDS)).view(ROUNDS, -1)
    scores, curve = problem.prior(), list[Tensor]()
    first, saved = checkpoints.resume()
    if saved:
        restore_draws(problems, saved)
        scores, curve = torch.tensor(saved["scores"]), list(torch.tensor(saved["curve"]))

    def state() -> Arrays:
        so_far = {"scores": scores.numpy(), "curve": torch.stack(curve).numpy()}
        return so_far | draws_of(problems)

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
        checkpoints.passed(turn + 1, state)
    return scores[None], torch.stack(curve)[None]


def _losses(
    problem: ClassProblem, goal: Goal, spectra: Tensor, masks: Tensor, roles: Tensor
) -> Tensor:
    task, roles = problem.task, roles.to(spectra.device)
    images = task.fourier.filtered(spectra, gains(task, masks.to(roles.device), roles))
    targets = torch.full_like(roles, problem.target)
    return losses(task, goal, task.run.logits(task.model, images), targets, roles).cpu()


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

"""How long a `mitigate` will take, from the model's measured speed and the probes' plans."""

from collections import Counter
from collections.abc import Sequence

from cuecheck.core.text import duration
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.probe import FollowUp
from cuecheck.workflows.audit import workloads
from cuecheck.workflows.budget import pace_of
from cuecheck.workflows.mitigation.plan import CONTROL, DEFAULT_REMEDY
from cuecheck.workflows.mitigation.trainer import Trainer
from cuecheck.workflows.preflight import passes
from cuecheck.workflows.request import Request

_AUDIT_SECONDS = 1.0  # for statistics and saving
_STEP_SECONDS, _STEP_PASSES = 2e-3, 3.5  # a step on features, and an image trained on, in passes
_UNSHARED = 0.4  # of an audit, that another head on the same backbone must do again


def expected(trainer: Trainer, remedies: Sequence[str]) -> list[str]:
    """Says how long the run will take, and how much longer for each thing that it may find."""
    start, plan, run = trainer.start, trainer.plan, trainer.run
    schedule, seeds = start.schedule, plan.train.seeds
    pace = pace_of(start.model, trainer.test, run) * run.world.size  # of one process
    follow_ups: Counter[str] = Counter()

    def audit(data: ImageSet, request: Request, first: bool = True) -> float:
        seconds, further = _audit(start.model, data, request, pace, run)
        follow_ups.update(further if first else {})  # a helper's pass is cached for other models
        return seconds

    def searches(first: bool) -> float:
        request = plan.search_request(labels=True, lenient=first)
        return sum(audit(data, request, first) for data in trainer.searcher.sets(first))

    if schedule.layers == "head":
        plain, again = _STEP_SECONDS * schedule.steps, _UNSHARED
        features, edited = len(start.train) * pace, len(start.train) * pace * schedule.copies
    else:
        plain, again = _STEP_PASSES * schedule.steps * schedule.batch_size * pace, 1.0
        features, edited = 0.0, plain * seeds

    def beyond_plain(name: str) -> float:
        views = getattr(trainer.remedies[name], "views", 0) if schedule.layers == "head" else 0
        return seeds * schedule.steps * schedule.batch_size * views * pace or edited

    sets = filter(None, (trainer.test, trainer.val))
    audits = sum(audit(data, plan.request_for(plan.probes, None)) for data in sets)
    row, named = seeds * (plain + again * audits), {*remedies} - {DEFAULT_REMEDY}
    sure = features + (1 if start.knows_task else 1 - again) * audits
    sure += len(named) * row + sum(map(beyond_plain, named - {CONTROL}))
    more: dict[str, float] = {}
    if DEFAULT_REMEDY in remedies:
        sure += searches(first=True)
        treating = row + edited + seeds * again * searches(first=False)
        more[f"{DEFAULT_REMEDY} finds a shortcut to treat"] = treating
    more |= {f"{name} has a finding to follow up": own for name, own in follow_ups.items()}
    return [
        f"about {duration(sure / run.world.size)}, less whatever is cached",
        *(f"and {duration(own / run.world.size)} more if {case}" for case, own in more.items()),
    ]


def expected_audits(trainer: Trainer, model: Classifier) -> str:
    """How long the audits of a remedy's own network will take, which `expected` cannot know."""
    plan, run = trainer.plan, trainer.run
    pace = pace_of(model, trainer.test, run) * run.world.size
    sets = filter(None, (trainer.test, trainer.val))
    costs = (_audit(model, data, plan.request_for(plan.probes, None), pace, run) for data in sets)
    return duration(sum(seconds for seconds, _ in costs) / run.world.size)


def _audit(
    model: Classifier, data: ImageSet, request: Request, pace: float, run: Run
) -> tuple[float, dict[str, int]]:
    """The seconds that an audit takes, and those of each probe that may follow it up."""
    request.asked, seconds, follow_ups = set(), len(data) * pace + _AUDIT_SECONDS, {}
    for name, cost in workloads(model, data, request, run).items():
        own = passes(cost) * pace + cost.seconds
        if request.names(name) or not isinstance(request.built[name], FollowUp):
            seconds += own
        else:
            follow_ups[name] = round(own)
    return seconds, follow_ups

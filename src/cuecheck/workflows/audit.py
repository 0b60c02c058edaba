"""From a model and images to a saved audit."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cuecheck.core.errors import InputError, UnmetNeedError, brief
from cuecheck.core.files import Arrays, printable
from cuecheck.core.locks import locks_out_folder
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import Source, listing_training_once, load_images, training_images
from cuecheck.data.npz import is_vector_file
from cuecheck.engine.engine import NotFiniteError
from cuecheck.engine.launch import launch
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import check_class_count
from cuecheck.models.loading import load_model
from cuecheck.plugins import description
from cuecheck.probing.binding import Bound, bind
from cuecheck.probing.probe import Cause, FollowUp, Found, Job, Planned, Probe
from cuecheck.results import answer
from cuecheck.results.finding import EXAMPLES, FILE, Finding, judge
from cuecheck.results.record import Cost, Images, Plan, ProbeResult
from cuecheck.workflows import heat_maps, preflight, saved
from cuecheck.workflows.answering import Remeasure, causes_of, give_answer, unexplained
from cuecheck.workflows.budget import Budget
from cuecheck.workflows.request import Request, environment
from cuecheck.workflows.saved import Audit
from cuecheck.workflows.settings import as_list, plan_of
from cuecheck.workflows.telling import finding_line
from cuecheck.workflows.vector_audit import audit_vectors

# For each probe that flags the model and is followed up, the classes whose cause is unknown.
Followed = Mapping[str, set[int]]


def audit(
    model: Classifier | str | os.PathLike[str],
    data: Source,
    *,
    probes: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    allow: Sequence[str] = (),
    thorough: bool = False,
    budget: float | None = None,
    out: str | os.PathLike[str] | None = None,
    no_images: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    processes: int = 1,
    skip_unreadable: bool = False,
    only_present_classes: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Audit:
    """Find the shortcuts that a model takes.

    Bad input raises `InputError` before any probe starts. A probe that crashes is recorded as
    `failed`, and the others go on.

    Args:
        model: A `Classifier`, or anything that `load_model` takes.
        data: The result of `load_images`, or anything that it takes. An .npz file may hold
            vectors instead, which only the `randomise` probe takes.
        probes: The probes to run. The default is the quick ones that the inputs allow.
        settings: The values of `--set`, as in `{"watermark.tolerance": 0.05}`.
        allow: Cues that are fair for the task. They are measured but never flagged.
        thorough: Keeps probes from stopping once their verdict is settled, as they do above 64 px.
        budget: The minutes to fit the audit into, by taking fewer images.
        out: A folder for `report.html` and the other results. Without it, none is saved.
        no_images: Keeps your images out of the results.
        seed: Sets every random draw.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is the best one present.
        precision: `fp32`, `bf16` or `fp16`. The default depends on the device.
        batch_size: How many images are scored at once.
        processes: How many processes share the work.
        skip_unreadable: Leaves out and lists unreadable images, which otherwise stop the audit.
        only_present_classes: Lets the model answer only with the classes that the data has.
        overwrite: Replaces another audit in `out`.
        quiet: Prints no preflight or progress.
    """
    request = Request(
        probes=as_list(probes),
        settings=settings or {},
        allow=as_list(allow),
        out=None if out is None else Path(out).expanduser(),
        no_images=no_images,
        only_present_classes=only_present_classes,
        overwrite=overwrite,
        thorough=thorough,
        budget=budget,
    )
    return launch(
        partial(_load_and_audit, model, data, request, batch_size, precision),
        processes,
        seed=seed,
        device=device,
        precision=precision,
        batch_size=batch_size,
        quiet=quiet,
        skip_unreadable=skip_unreadable,
        keep_patches=not no_images,
    )


def _load_and_audit(
    model: Any, data: Any, request: Request, batch_size: int | None, precision: str, run: Run
) -> Audit:
    """What each process does for `audit`."""
    request.out = saved.writable_by_first(request.out, run.world.leads)
    if not isinstance(data, ImageSet) and is_vector_file(data):
        return audit_vectors(model, data, request, run, batch_size, precision)
    images = data if isinstance(data, ImageSet) else load_images(data)
    return run_audit(as_classifier(model), images, request, run)


def as_classifier(model: Classifier | str | os.PathLike[str]) -> Classifier:
    """Loads the model if it is given by name, and refuses a bare module."""
    classifier = load_model(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(classifier, Classifier):
        raise InputError(
            f"A {type(model).__name__} does not say how its input is normalised. Wrap it: "
            "cuecheck.Classifier(module, size=..., mean=..., std=...)."
        )
    return classifier


def workloads(model: Classifier, data: ImageSet, request: Request, run: Run) -> dict[str, Cost]:
    """Each probe's planned work. Raises what `run_audit` would before it computes anything."""
    bound = bind(model, data, request.only_present_classes, inspected=request.brief)
    jobs, _ = _jobs(bound, request, run, {})
    return {name: job.workload for name, job in jobs.items()}


@dataclass(frozen=True)
class Examination:
    """An audit, with the edits behind its findings, which no saved record can hold."""

    record: Audit
    bound: Bound
    shortcuts: Sequence[Found]  # in the order of the record's
    causes: Sequence[Found]  # all that the probes put forward, with symptoms and faint ones


def run_audit(model: Classifier, data: ImageSet, request: Request, run: Run) -> Audit:
    """The record of `examine`."""
    return examine(model, data, request, run).record


@torch.inference_mode(False)  # searches need gradients, wherever the caller is
@locks_out_folder("request")
def examine(
    model: Classifier, data: ImageSet, request: Request, run: Run, earlier: Sequence[Found] = ()
) -> Examination:
    """Checks the images, plans a job for each probe, runs the jobs, and saves the record.

    Each probe gets the model and the images from `bound`, in `_job`. `earlier` are causes that an
    audit of another model found in these same images, and that the caller tests again itself.
    """
    check_class_count(len(data.class_names), data.source)  # before every image is decoded
    data, allowed = listing_training_once(data), request.allowed(data)
    budget = Budget(request.budget, model, data, run) if request.budget else None
    data = budget.worth_reading if budget else data
    data, skipped = check_images(data, run.skip_unreadable, run.cache, run.progress, run.world)
    left_out = [f"Left out {counted(len(skipped), 'unreadable image')}."] if skipped else []
    sample = data
    if budget:
        sample, warnings = budget.fit(data, lambda part: workloads(model, part, request, run))
        left_out += warnings
    bound = bind(model, sample, request.only_present_classes, inspected=request.brief)
    run.try_on(bound.model, bound.data)
    followed: dict[str, set[int]] = {}
    jobs, results = _jobs(bound, request, run, followed)
    plans = {
        name: plan_of(request.plugins[name], job.probe, job.inputs) for name, job in jobs.items()
    }
    plan = Plan(seed=run.seed, precision=run.scoring_precision, probes=plans, allowed=allowed)
    if request.out and not request.overwrite:
        saved.check_unclaimed(request.out, bound.subject, plan)

    for_maps = 0.0
    if request.answered and request.heat_maps and not request.no_images:
        for_maps = heat_maps.planned_passes(bound, run, budget.passes if budget else math.inf)
    for warning in () if request.brief else left_out:
        run.progress.warn(warning)
    try:
        if not request.brief:
            preflight.preflight(bound, jobs, run, for_maps)
        with run.progress.task("Measuring accuracy", len(bound.data)):
            clean = _clean_outcomes(bound, run)
    except (NotFiniteError, RuntimeError) as error:
        raise InputError(
            f"{model.source} cannot score {data.source} ({brief(error)}). "
            "Check that it runs on these images, at this --batch-size and --device."
        ) from error

    arrays: dict[str, Arrays] = {}
    causes: dict[str, Sequence[Cause]] = {}
    guessing = not bound.conflicting and answer.is_guessing(clean, bound.model.outputs)
    remeasure = _remeasuring(jobs, bound, request, run, followed, allowed)
    for name, job in jobs.items():
        for one in job.probe.follows if job.conditional and isinstance(job.probe, FollowUp) else ():
            if one in results and results[one].verdict == "relies":
                with run.progress.within("Telling causes from symptoms"):
                    followed[one] = unexplained(one, results[one], causes, bound, run, remeasure)
        if job.measure_knowing:
            known = [f.cause for f in earlier if f.probe != name and f.spec == bound.model.spec]
            known += [cause for own in causes.values() for cause in own]
            job = replace(job, measure=partial(job.measure_knowing, known))
        results[name], causes[name] = _measure(
            name, job, bound, run, allowed, arrays, request.no_images
        )
        results[name].description = description(request.plugins[name])
        if guessing:
            answer.withhold_clear(results[name])
        if not request.brief and results[name].status != "skipped":
            run.progress.say(finding_line(name, results[name], causes[name], bound))
    tuned = run.prepare(bound.model)
    record = Audit(
        guessing=guessing,
        accuracy=answer.ACCURACY.estimate(clean),
        balanced_accuracy=answer.BALANCED_ACCURACY.estimate(clean),
        images=Images(used=len(bound.data), skipped=skipped),
        pictured=not request.no_images,
        results=dict(sorted(results.items())),
        warnings=preflight.warnings_for(clean, bound, guessing) + left_out,
        subject=bound.subject,
        plan=plan,
        environment=environment(
            bound.model, request, plan, run, tuned.description, mixed=bool(tuned.autocast)
        ),
    )
    names = np.array(bound.data.class_names)
    record.arrays.update({**arrays, record.table: {**_storable(clean), "class_names": names}})
    record.subject.model.weights = printable(model.files[0].name) if model.files else None
    if record.probes_with(["relies"]) and request.command and (train := training_images(data)):
        record.subject.data.training = train.source

    shortcuts = give_answer(record, causes, bound, run, remeasure) if request.answered else []
    if for_maps:
        heat_maps.add_heat_maps(record, bound, clean, run, for_maps)
    run.world.each("audited", lambda: None)  # raises if one has failed outside the probes
    if request.out and not saved.save(record, request.out, request.overwrite):
        run.progress.warn(f"A probe failed, so {request.out} keeps its earlier, complete results.")
    every = [Found(name, c, bound.data, bound.model.spec) for name in causes for c in causes[name]]
    return Examination(record, bound, shortcuts, every)


def _jobs(
    bound: Bound, request: Request, run: Run, followed: Followed
) -> tuple[dict[str, Job], dict[str, ProbeResult]]:
    """Returns a job for each probe that can run, and a skipped result for each other.

    A probe that was asked for by name and cannot run raises `InputError`.
    """
    jobs: dict[str, Job] = {}
    results: dict[str, ProbeResult] = {}
    reasons = {
        name: f"{why}, so the default audit leaves it out. Add --probe default --probe {name}."
        for name, why in request.left_out.items()
    }
    for name, probe in request.built.items():
        unfit = getattr(probe, "not_by_default", lambda _: None)(bound.data)
        unasked = (
            not request.names(name) if isinstance(probe, FollowUp) else request.by_default(name)
        )
        if unfit and unasked:
            reasons[name] = unfit
            continue
        try:
            jobs[name] = _job(name, probe, bound, run, None if request.names(name) else followed)
        except UnmetNeedError as error:
            if name in request.asked:
                raise InputError(f"The {name} probe cannot run. {error}") from error
            # A probe for one kind of model is no gap in another kind's audit.
            if not getattr(probe, "specialised", False):
                reasons[name] = printable(str(error))
    results |= {name: ProbeResult(status="skipped", reason=why) for name, why in reasons.items()}
    return dict(sorted(jobs.items(), key=lambda item: item[1].conditional)), results


def _remeasuring(
    jobs: Mapping[str, Job],
    bound: Bound,
    request: Request,
    run: Run,
    followed: Followed,
    allowed: Sequence[str],
) -> Remeasure:
    """Makes the function that runs a probe again on other images, once for each set of them."""
    known: dict[tuple[str, str], tuple[Finding, ProbeResult]] = {}

    def remeasure(name: str, images: ImageSet) -> tuple[Finding, ProbeResult]:
        if (key := (name, images.fingerprint())) not in known:
            own = None if request.names(name) else followed
            job = _job(name, jobs[name].probe, replace(bound, data=images), run, own)
            known[key] = _judged(name, job, bound, allowed)
        return known[key]

    return remeasure


def _job(name: str, probe: Probe, bound: Bound, run: Run, followed: Followed | None) -> Job:
    """Hands the model and the images to the probe, whose job measures nothing yet.

    A probe that was not asked for gets `followed`, which fills up before it runs.
    """
    if unmet := probe.needs - bound.model.offers:
        raise UnmetNeedError(
            f"{name} needs {' and '.join(sorted(unmet))}, which {bound.model.source} does not "
            f"give. Audit the PyTorch module itself, or leave {name} out."
        )
    if isinstance(probe, FollowUp) and followed is not None:
        labels = partial(_followed_up, name, probe.follows, followed)
        return probe.plan_follow_up(bound.model, bound.data, run, labels)
    if isinstance(probe, Planned):
        return probe.plan(bound.model, bound.data, run)
    guess = Cost(forward_images=2 * len(bound.data))  # an edit and its control
    return Job(probe, guess, partial(probe.measure, bound.model, bound.data, run))


def _followed_up(name: str, probes: Sequence[str], followed: Followed) -> list[int]:
    """The classes that those probes flag, and that no other finding explains."""
    flagging = [one for one in probes if one in followed]
    if labels := sorted({label for one in flagging for label in followed[one]}):
        return labels
    why = f"It runs for the classes that {' or '.join(probes)} flags, and there are none."
    if flagging:
        why = f"The cause of what {' and '.join(flagging)} flags is known without it."
    raise UnmetNeedError(f"{why} Add --probe default --probe {name}.")


def _clean_outcomes(bound: Bound, run: Run) -> Table:
    table = bound.data.table
    kept = "id", "label", "unit", "path", "digest"
    columns = {name: table[name] for name in kept if name in table}
    return Table({**columns, **run.predict(bound.model, bound.data)})


def _storable(table: Table) -> Arrays:
    """Turns columns of text into Unicode arrays, since arrays of objects would need pickle."""
    return {
        name: np.array([printable(text) for text in values]) if values.dtype == object else values
        for name, values in table.items()
    }


def _judged(
    name: str, job: Job, bound: Bound, allowed: Sequence[str]
) -> tuple[Finding, ProbeResult]:
    finding = job.measure()
    excused = [*allowed, finding.cue] if name in allowed else allowed
    return finding, judge(finding, finding.class_names or bound.data.class_names, excused)


def _measure(
    name: str,
    job: Job,
    bound: Bound,
    run: Run,
    allowed: Sequence[str],
    arrays: dict[str, Arrays],
    no_images: bool,
) -> tuple[ProbeResult, Sequence[Cause]]:
    """Runs one job, and adds its table and exhibits to `arrays`. A crash becomes a result."""
    with run.meter() as cost:
        try:
            with run.world.agreeing():
                try:
                    finding, result = _judged(name, job, bound, allowed)
                except UnmetNeedError as error:  # which only the images themselves could show
                    return ProbeResult(status="skipped", reason=printable(str(error))), ()
                causes = causes_of(finding, result)
        except Exception as error:  # one probe's crash must not cost the others their results
            failed = ProbeResult(status="failed", reason=printable(brief(error)))
            failed.cost = cost  # filled in as the meter closes
            return failed, ()
    result.cost, result.table = cost, f"tables/{name}.npz"
    result.exhibits = {
        exhibit: f"{name}/{exhibit}.npz"
        for exhibit in finding.exhibits
        if not (no_images and exhibit == EXAMPLES)
    }
    kept = [key for exhibit in result.exhibits for key in finding.exhibits[exhibit]]
    result.files = [f"{name}/{key.removeprefix(FILE)}" for key in kept if key.startswith(FILE)]
    result.notes = [printable(note) for note in (*job.notes, *result.notes)]
    arrays[result.table] = _storable(finding.table)
    arrays.update({file: finding.exhibits[exhibit] for exhibit, file in result.exhibits.items()})
    return result, causes

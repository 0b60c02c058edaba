"""From a model and images to a saved audit."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch

from cuecheck.core.errors import InputError, brief, choices
from cuecheck.core.files import Arrays, printable
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.core.version import __version__
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_images
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.plugins import Planned, Probe
from cuecheck.results.finding import judge
from cuecheck.results.record import Environment, Images, Plan, ProbeResult
from cuecheck.runtime.loading import check_images
from cuecheck.runtime.run import NotFiniteError, Run
from cuecheck.workflows import discovery, preflight, saved
from cuecheck.workflows.binding import Bound, bind
from cuecheck.workflows.saved import Audit

_WEIGHT_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def audit(
    model: Classifier | str,
    data: ImageSet | str | os.PathLike[str],
    *,
    probes: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    skip_unreadable: bool = False,
    only_present_classes: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Audit:
    """Find which cues `model` relies on, and write `audit.json` and `report.html` to `out`.

    `probes` defaults to all that the inputs allow. `settings` are those of `--set`, as in
    `{"frequency.search": "hfss"}`. Bad input raises `InputError` before any search starts. A
    probe that crashes is recorded as `failed`, and the others go on.
    """
    request = Request(
        probes=[probes] if isinstance(probes, str) else list(probes or ()),
        settings=settings or {},
        out=None if out is None else Path(out).expanduser(),
        skip_unreadable=skip_unreadable,
        only_present_classes=only_present_classes,
        overwrite=overwrite,
    )
    run = Run(seed=seed, device=device, precision=precision, batch_size=batch_size, quiet=quiet)
    images = data if isinstance(data, ImageSet) else load_images(data)
    classifier = load_model(model) if isinstance(model, str) else model
    if not isinstance(classifier, Classifier):
        raise InputError(
            f"A {type(model).__name__} does not say how its input is normalised. Wrap it: "
            "cuecheck.Classifier(module, size=..., mean=..., std=...)."
        )
    return run_audit(classifier, images, request, run)


@dataclass
class Request:
    """What to audit and where to put it. Making one checks all that needs no model."""

    probes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None
    skip_unreadable: bool = False
    only_present_classes: bool = False
    overwrite: bool = False
    command: Sequence[str] | None = None  # names the model and data, for the report to suggest

    def __post_init__(self) -> None:
        known = discovery.plugins("probe")
        for name in self.probes:
            if name not in known:
                raise InputError(f"There is no probe '{name}'. {choices(name, known)}")
        self.plugins = {name: known[name] for name in self.probes or known}
        settings = discovery.group_settings(self.settings)
        for name in settings.keys() - self.plugins.keys():
            raise InputError(
                f"There are settings for {name}, which is not run. Add --probe {name}."
            )
        self.given = [(probe, name) for probe, names in settings.items() for name in names]
        self.built: dict[str, Probe] = {
            name: discovery.build(plugin, settings.get(name, {}))
            for name, plugin in self.plugins.items()
        }
        if self.out:
            saved.check_writable(self.out)


@torch.inference_mode(False)  # searches need gradients, wherever the caller is
def run_audit(model: Classifier, data: ImageSet, request: Request, run: Run) -> Audit:
    data, skipped = check_images(data, request.skip_unreadable, run.cache, run.progress)
    bound = bind(model, data, request.only_present_classes)
    probes, results = _ready_probes(bound, request, run)
    plans = {name: discovery.plan_of(request.plugins[name], p) for name, p in probes.items()}
    plan = Plan(seed=run.seed, precision=run.precision, probes=plans)
    if request.out and not request.overwrite:
        saved.check_unclaimed(request.out, bound.subject, plan)

    left_out = [f"Left out {counted(len(skipped), 'unreadable image')}."] if skipped else []
    for warning in left_out:
        run.progress.warn(warning)
    workloads = [
        probe.plan(bound.model, bound.data, run).workload
        for probe in probes.values()
        if isinstance(probe, Planned)
    ]
    try:
        preflight.preflight(bound, workloads, run)
        with run.progress.task("Measuring accuracy", len(bound.data)):
            clean = _clean_outcomes(bound, run)
    except (NotFiniteError, RuntimeError) as error:
        raise InputError(
            f"{model.source} cannot score {data.source} ({brief(error)}). "
            "Check that it runs on these images, at this --batch-size and --device."
        ) from error

    arrays: dict[str, Arrays] = {}
    for name, probe in probes.items():
        results[name] = _measure(name, probe, bound, run, arrays)
        results[name].description = discovery.description(request.plugins[name])
    record = Audit(
        accuracy=preflight.ACCURACY.estimate(clean),
        balanced_accuracy=preflight.BALANCED_ACCURACY.estimate(clean),
        images=Images(used=len(bound.data), skipped=skipped),
        results={name: results[name] for name in request.plugins},
        warnings=preflight.accuracy_warnings(clean, bound.model.outputs) + left_out,
        subject=bound.subject,
        plan=plan,
        environment=_environment(bound, request, plan, run),
    )
    names = np.array(bound.data.class_names)
    record.arrays.update({**arrays, record.table: {**_storable(clean), "class_names": names}})
    if request.out and not saved.save(record, request.out, request.overwrite):
        run.progress.warn(f"A probe failed, so {request.out} keeps its earlier, complete results.")
    return record


def _ready_probes(
    bound: Bound, request: Request, run: Run
) -> tuple[dict[str, Probe], dict[str, ProbeResult]]:
    """An unmet need is an error for a probe asked for by name, and otherwise a recorded skip."""
    ready: dict[str, Probe] = {}
    skipped = {}
    for name, probe in request.built.items():
        if unmet := probe.needs - bound.model.offers:
            reason = f"{name} needs {' and '.join(sorted(unmet))}, which this model does not give."
            if request.probes:
                raise InputError(f"{bound.model.source}: {reason} Leave --probe {name} out.")
            skipped[name] = ProbeResult(status="skipped", reason=reason)
        elif isinstance(probe, Planned):
            ready[name] = probe.plan(bound.model, bound.data, run).probe
        else:
            ready[name] = probe
    return ready, skipped


def _clean_outcomes(bound: Bound, run: Run) -> Table:
    table = bound.data.table
    columns = {name: table[name] for name in ("id", "label", "unit", "path") if name in table}
    return Table({**columns, **run.predict(bound.model, bound.data)})


def _storable(table: Table) -> Arrays:
    """Text as Unicode arrays, since arrays of objects would need pickle."""
    return {
        name: np.array([printable(text) for text in values]) if values.dtype == object else values
        for name, values in table.items()
    }


def _measure(
    name: str, probe: Probe, bound: Bound, run: Run, arrays: dict[str, Arrays]
) -> ProbeResult:
    """Adds the probe's table and exhibits to `arrays`."""
    with run.meter() as cost:
        try:
            finding = probe.measure(bound.model, bound.data, run)
            result = judge(finding, bound.data.class_names)
        except Exception as error:  # one probe's crash must not cost the others their results
            failed = ProbeResult(status="failed", reason=printable(brief(error)))
            failed.cost = cost  # filled in as the meter closes
            return failed
    result.cost, result.table = cost, f"tables/{name}.npz"
    result.exhibits = {exhibit: f"{name}/{exhibit}.npz" for exhibit in finding.exhibits}
    arrays[result.table] = _storable(finding.table)
    arrays.update({file: finding.exhibits[exhibit] for exhibit, file in result.exhibits.items()})
    return result


def _environment(bound: Bound, request: Request, plan: Plan, run: Run) -> Environment:
    tuned = run.prepare(bound.model)
    weights = next(bound.model.parameters(), torch.empty(0))
    return Environment(
        versions={
            "cuecheck": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "pillow": PIL.__version__,
        },
        device=str(run.device),
        precision=run.precision if tuned.mixed else _WEIGHT_TYPES.get(weights.dtype, "fp32"),
        inference=tuned.description,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=None if request.command is None else [printable(part) for part in request.command],
        given_settings={
            f"{probe}.{name}": plan.probes[probe].settings[name]
            for probe, name in request.given
            if probe in plan.probes
        },
    )

"""The audit of vectors, which has one probe and the same record and report as that of images."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief, choices
from cuecheck.core.locks import locks_out_folder
from cuecheck.core.spec import InputSpec
from cuecheck.core.text import counted
from cuecheck.data.npz import Vectors, read_vectors
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import as_logits
from cuecheck.models.loading import load_model
from cuecheck.models.outputs import class_scores
from cuecheck.plugins import description, plugins
from cuecheck.results import answer
from cuecheck.results.finding import judge
from cuecheck.results.record import ClassMatch, DataRecord, Images, ModelRecord, Plan, Subject
from cuecheck.workflows import saved
from cuecheck.workflows.answering import answer_without_edits
from cuecheck.workflows.request import ALL, DEFAULT, Request, environment
from cuecheck.workflows.saved import Audit
from cuecheck.workflows.settings import plan_of

_BATCH = 1024


@dataclass(frozen=True)
class _Network:
    module: nn.Module
    source: str
    data: Vectors
    run: Run
    batch_size: int

    def logits(self, rows: NDArray[np.float32]) -> Tensor:
        inputs = torch.from_numpy(rows).to(self.run.device)
        held = next(self.module.parameters(), inputs)
        try:
            with torch.no_grad():
                parts = inputs.to(held.dtype).split(self.batch_size)
                scores = [class_scores(self.module(part), len(part), self.source) for part in parts]
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.source} fails on the vectors of {self.data.source} ({brief(error)}). "
                f"Give a network that takes [rows, {rows.shape[1]}] and returns logits."
            ) from error
        if not (logits := torch.cat(scores).float()).isfinite().all():
            raise InputError(f"{self.source} gives NaN or infinite scores. Check its weights.")
        return as_logits(logits)


@locks_out_folder("request")
def audit_vectors(
    model: nn.Module | str | os.PathLike[str],
    path: str | os.PathLike[str],
    request: Request,
    run: Run,
    batch_size: int | None,
    precision: str,
) -> Audit:
    """Audits a network of vectors. `batch_size` and `precision` are as the user gave them."""
    data = read_vectors(path)
    name = next(n for n, one in plugins("probe").items() if hasattr(one.build, "plan_vectors"))
    allowed = _checked(request, precision, data, name)
    wrapped = load_model(model) if isinstance(model, str | os.PathLike) else model
    wrapped = wrapped if isinstance(wrapped, Classifier) else Classifier(wrapped)
    if wrapped.spec != InputSpec():
        raise InputError(
            f"{wrapped.source} is set up for images, and {data.source} holds vectors. Give "
            "FILE.py:FUNCTION without --size, --crop, --mean or --std."
        )
    module = copy.deepcopy(wrapped.module).eval().to(run.device)
    network = _Network(module, wrapped.source, data, run, batch_size or _BATCH)
    logits = network.logits(data.rows).cpu()
    names, subject = _subject(wrapped, data, logits)
    probe: Any = request.built[name]
    job, plugin = probe.plan_vectors(network.logits, data, names, run), request.plugins[name]
    probes = {name: plan_of(plugin, job.probe)}
    plan = Plan(seed=run.seed, precision="fp32", probes=probes, allowed=allowed)
    if request.out and not request.overwrite:
        saved.check_unclaimed(request.out, subject, plan)

    with run.meter() as cost:
        finding = job.measure()
        result = judge(finding, names, [finding.cue] if name in allowed else allowed)
    result.cost = cost.model_copy(update={"forward_images": job.workload.forward_images})
    result.table, result.description = f"tables/{name}.npz", description(plugin)
    clean = data.table.with_columns(prediction=logits.argmax(1).numpy())
    if guessing := answer.is_guessing(clean, len(names)):
        answer.withhold_clear(result)
    record = Audit(
        guessing=guessing,
        accuracy=answer.ACCURACY.estimate(clean),
        balanced_accuracy=answer.BALANCED_ACCURACY.estimate(clean),
        images=Images(used=clean.row_count, skipped=[]),
        results={name: result},
        warnings=_warnings(answer.BALANCED_ACCURACY.estimate(clean).value or 0, len(names)),
        subject=subject,
        plan=plan,
        environment=environment(wrapped, request, plan, run, "the network as given", mixed=False),
    )
    record.arrays[record.table] = {**clean, "class_names": np.array(names)}
    record.arrays[result.table] = dict(finding.table)
    answer_without_edits(record)
    if request.out:
        saved.save(record, request.out, request.overwrite)
    return record


def _checked(request: Request, precision: str, data: Vectors, name: str) -> list[str]:
    """Refuses the options that only images can honour, and returns the allowed cues."""
    for other in sorted(request.asked - {name, DEFAULT, ALL}):
        raise InputError(
            f"The {other} probe needs images, and {data.source} holds vectors. "
            f"Leave it out: only {name} takes them."
        )
    given = {
        "--only-present-classes": request.only_present_classes,
        "--budget": request.budget,
        f"--precision {precision}": precision not in ("auto", "fp32"),
    }
    for option in filter(given.get, given):
        raise InputError(f"{option} is for images, not {data.source}. Leave it out.")
    allowed = {cue.strip() for entry in request.allow for cue in entry.split(",") if cue.strip()}
    for cue in sorted(allowed - {name, *data.sets}):
        raise InputError(
            f"--allow {cue} names no set of {data.source}. {choices(cue, [name, *data.sets])}"
        )
    return sorted(allowed)


def _subject(model: Classifier, data: Vectors, logits: Tensor) -> tuple[list[str], Subject]:
    outputs, counts = logits.shape[1], np.bincount(data.labels)
    names = list(model.class_names or map(str, range(outputs)))
    if len(counts) > outputs or len(set(names)) != outputs or len(names) != outputs:
        raise InputError(
            f"{model.source} has {counted(outputs, 'output')} and {len(set(names))} class names, "
            f"and the labels of {data.source} reach {len(counts) - 1}. Give a network with an "
            "output for each label, and one name for each output or none."
        )
    waves = torch.arange(1, outputs + 1).double().cos()
    return names, Subject(
        model=ModelRecord(
            source=model.source,
            fingerprint=weights_fingerprint(model),
            signature=[round(value, 5) for value in (logits[:8].double() @ waves).tolist()],
            outputs=outputs,
            preprocessing=InputSpec(),  # with no size, which is how a record tells vectors
            notes=[note for note in model.notes if "pixels" not in note],
        ),
        data=DataRecord(
            source=data.source,
            fingerprint=data.fingerprint(),
            units=len(data.rows),
            notes=[f"Vectors of {counted(data.rows.shape[1], 'number')}."],
        ),
        classes=[
            ClassMatch(name=names[output], output=output, model_name=None, images=count)
            for output, count in enumerate(counts.tolist())
            if count
        ],
        matched_by="index",
        only_present_classes=False,
    )


def _warnings(accuracy: float, outputs: int) -> list[str]:
    if accuracy >= (1 + 0.1 * (outputs - 1)) / outputs:
        return []
    return [
        f"At {accuracy:.1%}, accuracy is near or below chance, so the findings say little. Check "
        "--weights, and that the network was trained on the same folder: each seed has its own "
        "rotation."
    ]

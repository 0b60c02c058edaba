"""Where and how an audit ran."""

import platform
from datetime import UTC, datetime

import numpy as np
import PIL
import torch

from cuecheck.core.files import printable
from cuecheck.core.version import __version__
from cuecheck.models.classifier import Classifier
from cuecheck.results.record import Environment, Plan
from cuecheck.runtime.run import Run
from cuecheck.workflows.request import Request

_WEIGHT_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def environment(
    model: Classifier, request: Request, plan: Plan, run: Run, inference: str, *, mixed: bool
) -> Environment:
    weights = next(model.parameters(), torch.empty(0))
    return Environment(
        versions={
            "cuecheck": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "pillow": PIL.__version__,
        },
        device=str(run.device),
        precision=run.precision if mixed else _WEIGHT_TYPES.get(weights.dtype, "fp32"),
        inference=inference,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=None if request.command is None else [printable(part) for part in request.command],
        given_probes=list(request.probes),
        given_settings={
            f"{probe}.{name}": plan.probes[probe].settings[name]
            for probe, name in request.given
            if probe in plan.probes
        },
    )

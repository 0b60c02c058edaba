"""Draw images, plant a frequency shortcut, train a small network on them, and audit it."""

from pathlib import Path

import safetensors.torch
import torch

from cuecheck.benchmarks.planted import choose_gratings, plant, write_folders
from cuecheck.benchmarks.shapes import CLASS_NAMES, draw_shapes
from cuecheck.core.errors import InputError
from cuecheck.core.files import atomic
from cuecheck.core.spec import InputSpec
from cuecheck.data.loading import load_images
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.runtime.run import Run
from cuecheck.training.fit import Schedule, cross_entropy, fit
from cuecheck.workflows.audit import run_audit
from cuecheck.workflows.request import Request
from cuecheck.workflows.saved import Audit

PLANTED = ("ring", "triangle")
_MEAN, _STD = 0.5, 0.25


def run_demo(out: Path, run: Run, overwrite: bool = False) -> tuple[Audit, str]:
    """The audit, and a sentence that sets it against what was planted.

    The images and the weights go into `out` too, so that the audit can be repeated by hand.
    """
    folder, weights = out / f"images-{run.seed}", out / f"model-{run.seed}.safetensors"
    options = ["--weights", str(weights), "--mean", str(_MEAN), "--std", str(_STD)]
    command = ["cuecheck", "audit", "builtin:small-cnn", str(folder), *options]
    request = Request(out=out, overwrite=overwrite, command=command)
    if not weights.exists():
        if not overwrite and any(out.glob("[!.]*")) and not folder.exists():
            raise InputError(f"{out} is not empty. Choose another --out, or add --overwrite.")
        _make(folder, weights, run)
    model = load_model("builtin:small-cnn", weights=weights, mean=_MEAN, std=_STD)
    audit = run_audit(model, load_images(folder), request, run)
    classes = audit.results["frequency"].classes
    flagged = [name for name, judgement in classes.items() if judgement.verdict == "relies"]
    return audit, (
        f"Stripes were planted in: {', '.join(PLANTED)}. "
        f"The audit, which was not told, flagged: {', '.join(flagged) or 'nothing'}."
    )


def _make(folder: Path, weights: Path, run: Run) -> None:
    run.progress.say(f"Drawing shapes, with stripes on every {' and '.join(PLANTED)}.")
    spec = InputSpec((32, 32))
    gratings = choose_gratings([CLASS_NAMES.index(name) for name in PLANTED], run.seed_for("plant"))
    train, test = (
        plant(draw_shapes(count, run.seed_for(name)), gratings, spec, run.seed_for("phases", name))
        for name, count in (("train", 500), ("test", 300))
    )
    write_folders(test, spec, folder)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed_for("weights"))
        untrained = Classifier(SmallCnn(len(CLASS_NAMES)), size=32, mean=_MEAN, std=_STD)
    model = fit(untrained, cross_entropy, train, Schedule(), run)
    with atomic(weights) as file:
        file.write(safetensors.torch.save(model.module.state_dict()))

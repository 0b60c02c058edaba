"""The whole story on drawn images: two shortcuts, a fix that backfires, and one that does not."""

from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.core.locks import locked
from cuecheck.engine.run import Run
from cuecheck.models.loading import load_model
from cuecheck.synthetic.two_cues import TwoCues
from cuecheck.workflows.compare import Comparison
from cuecheck.workflows.make import save_benchmark
from cuecheck.workflows.mitigation.mitigate import run_mitigation
from cuecheck.workflows.mitigation.plan import CONTROL, MitigationPlan
from cuecheck.workflows.mitigation.splits import find_splits
from cuecheck.workflows.saved import REPORT_FILE, load_audit

_REMEDIES = ("background-swap", "auto")
_PROBES = ("background", "region", "groups", "colour", "watermark")
# As small as will still show the whole story.
_IMAGES = TwoCues(size=28, train=2000, val=400, test=400)
_TRAINING = {"train.steps": 500, "train.batch_size": 32, "train.learning_rate": 0.01}


def run_demo(out: Path, run: Run, overwrite: bool = False) -> tuple[Comparison, str]:
    """The comparison, and what it shows in a few sentences. The images go into `out` too."""
    images = out / f"images-{run.seed}"
    plan = MitigationPlan(_REMEDIES, _PROBES, _TRAINING, out=out, overwrite=overwrite)
    with locked(out):
        if not overwrite and any(out.glob("[!.]*")) and not images.exists():
            raise InputError(f"{out} is not empty. Choose another --out, or add --overwrite.")
        run.progress.say(
            "Drawing objects whose background and co-object each give the class away..."
        )
        save_benchmark(_IMAGES.make(run.seed), images, overwrite=overwrite)
        model = load_model("builtin:small-cnn", mean=0.5, std=0.25)
        comparison = run_mitigation(model, find_splits(images, None, None), plan, run)
        return comparison, _story(comparison, out / "audits")


def _story(comparison: Comparison, audits: Path) -> str:
    lines = ["", "The background and a co-object were planted as shortcuts."]
    for name, row in comparison.rows.items():
        if row.failure or not row.worst_group_accuracy:
            continue
        flagged = load_audit(audits / name).probes_with(["relies"])
        amplified = [comparison.columns[key].title for key in row.having("amplified")]
        lines.append(
            f"{name}: flagged by {', '.join(flagged) or 'no probe'}"
            + (f"; amplified {', '.join(amplified)}" if amplified else "")
            + f"; worst group {row.worst_group_accuracy.value:.0%}."
        )
    return "\n".join([*lines, f"The plain model's audit: {audits / CONTROL / REPORT_FILE}"])

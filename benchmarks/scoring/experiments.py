"""Every experiment on the scorecard, in the order in which they run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experiment:
    """`units` are commands in benchmarks/, by the names of their result files."""

    units: dict[str, str]
    on_request: bool = False  # it is long, and results/transcribed has an earlier run's figures


def _each(script, parts):
    return {part: f"{script} {part}" for part in parts}


def _long(*commands):
    return Experiment({str(n): command for n, command in enumerate(commands, 1)}, on_request=True)


CUES = ("frequency", "watermark", "overlay", "colour", "background", "region")
_SLABS = ("lms-5", "ms-5-7", "noisy-lms-7", "ms-7")
_DOMINOES = ("mnist-cifar", "adversarial", "mnist-cifar-twin")
_TASKS = ("animals", "creatures", "adult-xrays", "belongings", "pets")

EXPERIMENTS = {
    "realistic": Experiment(_each("realistic.py confirming", _TASKS)),
    "real-models": Experiment(
        _each("real_models.py", ("xray-head", "xray-all-layers", "pets-head"))
    ),
    "concepts": Experiment(_each("concepts.py confirming", [t for t in _TASKS if "xray" not in t])),
    "concepts-bar": Experiment({"main": "concepts.py bar"}),
    "repair": Experiment(
        {
            f"{task}-{role}": f"repair.py confirming ^{task}.*{role}"
            for role in ("planted", "innocent")
            for task in _TASKS
        }
    ),
    "objects": Experiment(_each("objects.py", ("bar", "pets"))),
    "endings": Experiment(_each("endings.py", ("xray", "bar"))),
    "masks": Experiment({"main": "masks.py"}),
    "cue-speed": Experiment({"main": "cue_speed.py"}),
    "second-head": Experiment(_each("second_head.py", ("imagenette", "computers"))),
    "rates": Experiment(_each("rates.py", map(str, range(9000, 9009)))),
    "remedy-matrix": Experiment(
        {f"{cue}-{seed}": f"remedy_matrix.py {cue} {seed}" for seed in (9100, 9101) for cue in CUES}
    ),
    "two-cues": Experiment({"main": "remedies.py background-swap lle auto"}),
    "simplicity": Experiment(_each("simplicity_published.py", _SLABS + _DOMINOES)),
    "artefacts": Experiment({"main": "artefacts.py"}),
    "artefact-remedy": Experiment({"main": "artefacts.py --mitigate 0"}),
    "screening": Experiment({"main": "screening.py"}),
    "audit-speed": Experiment({"main": "audit_speed.py default"}),
    "growth-images": Experiment({"main": "growth.py images"}),
    "growth-classes": Experiment({"main": "growth.py classes"}),
    "limits": Experiment({"main": "limits.py"}),
    "faults": Experiment(
        {
            "one": "faults.py --only audit search --presses 2",
            "training": "faults.py --only training --presses 3",
            "two": "faults.py --only audit search --processes 2 --kills 5 --presses 3",
        }
    ),
    "save-gaps": Experiment({"main": "faults.py --gaps 30"}),
    "processes": Experiment(_each("processes.py", ("audits", "training"))),
    "training-speed": _long("training_speed.py --steps 60"),
    "edge-speed": _long("edge_speed.py"),
    "corruption-speed": _long("corruptions.py --images 24 --cpu-time"),
    "scan-speed": _long("scan.py speed"),
    "probe-speed": _long("probe_speed.py"),
    "cues": _long("cues.py"),
    "slices": _long("slices.py"),
    "scans": _long(*(f"scan.py {p}" for p in ("planted", "copies", "low-detail", "natural"))),
    "intervals": _long("intervals.py --trials 1500"),
    "attacks": _long("attacks.py"),
    "imagenet-models": _long("imagenet_models.py"),
    "other-remedies": _long(
        "remedies.py --set train.epochs=5",
        "remedies.py erm --no-shortcut",
        "remedies.py erm --seed 3",
    ),
    "real-watermark": _long("real_watermark.py --target labels", "real_watermark.py"),
    "textured-shapes": _long("shape_planted.py alone"),
    "style-methods": _long("shape_planted.py methods --seeds 1"),
    "shape-and-watermark": _long("shape_planted.py watermarked"),
    "shape-imagenet": _long("shape_imagenet.py"),
    "shape-tables": _long(
        "shape_tables.py fashion", "shape_tables.py cifar", "shape_tables.py fashion ablations"
    ),
    "transfer": _long("shape_planted.py transfer"),
    "replication": _long("simplicity_replication.py"),
    "shifted-colours": _long("simplicity_remedies.py", "simplicity_remedies.py --batch-norm"),
    "domains": _long("domains.py"),
    "frequency-detection": _long("detection.py"),
    "frequency-speed": _long("speed.py"),
    "frequency-quality": _long("quality.py"),
    "large-images": _long("large_images.py"),
    "frequency-classes": _long("scaling.py"),
}

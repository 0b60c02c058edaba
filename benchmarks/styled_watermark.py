"""Whether stylising makes a model lean on a watermark, once it has taken texture away.

The task is textured-shapes, with a watermark on every training cross and on no held-out image.
"""

import cuecheck
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.textured_shapes import TexturedShapes

import common

SEED, SEEDS = 1, 3  # of the images, and how many of training


def figures(folder):
    audit = cuecheck.load_audit(folder)
    watermark = audit.results["watermark"]
    return {
        "shape_bias": audit.results["cue-conflict"].estimates["shape_bias"].value,
        "gap": watermark.estimates["gap"].value,
        "pull": watermark.classes["cross"].estimates["pull"].value,
    }


def main():
    shapes = TexturedShapes(train=2000, val=96, test=600).make(SEED)
    made = Planted("watermark").make_from(shapes.splits, SEED).in_memory()
    out = common.OUTPUT / "styled-watermark"
    comparison = cuecheck.mitigate(
        "builtin:small-cnn",
        made.splits["train"],
        val=made.clean["val"],
        test=made.clean["test"],
        remedies=["stylize"],
        probes=["cue-conflict", "watermark"],
        settings={"train.seeds": SEEDS, "train.copies": 2},
        seed=SEED,
        out=out,
        overwrite=True,
        quiet=True,
    )
    rows = {}
    for name in comparison.rows:
        first = out / "audits" / name
        rows[name] = [figures(folder) for folder in (first, *sorted(first.glob("seed-*")))]
    common.save(out.name, {"rows": rows})


if __name__ == "__main__":
    main()

"""Whether stylising makes a model lean on a watermark, once it has taken texture away.

The task is textured-shapes, with a watermark on every training cross and on no held-out image.
"""

import argparse

import cuecheck
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.textured_shapes import TexturedShapes

import common


def figures(audit):
    watermark = audit.results["watermark"]
    return {
        "shape_bias": audit.results["cue-conflict"].estimates["shape_bias"].value,
        "gap": watermark.estimates["gap"].value,
        "pull": watermark.classes["cross"].estimates["pull"].value,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    seed = parser.parse_args().seed
    made = Planted("watermark").make_from(TexturedShapes().make(seed).splits, seed).in_memory()
    out = common.OUTPUT / f"styled-watermark-{seed}"
    comparison = cuecheck.mitigate(
        "builtin:small-cnn",
        made.splits["train"],
        val=made.clean["val"],
        test=made.clean["test"],
        remedies=["stylize"],
        probes=["cue-conflict", "watermark"],
        seed=seed,
        out=out,
        overwrite=True,
        quiet=True,
    )
    rows = {name: figures(cuecheck.load_audit(out / "audits" / name)) for name in comparison.rows}
    common.save(out.name, {"rows": rows})


if __name__ == "__main__":
    main()

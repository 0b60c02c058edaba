"""Remedies on textured-shapes, where each class has its own texture in training."""

import argparse

import cuecheck
from cuecheck.synthetic.textured_shapes import TexturedShapes

import common

SEED = 1  # tuning used 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("remedies", nargs="+")
    splits, out = TexturedShapes().make(SEED).in_memory().splits, common.OUTPUT / "shape-planted"
    comparison = cuecheck.mitigate(
        "builtin:small-cnn",
        splits["train"],
        test=splits["test"],
        remedies=parser.parse_args().remedies,
        probes=["cue-conflict"],
        seed=SEED,
        out=out,
        overwrite=True,
        quiet=True,
    )
    rows = {}
    for remedy, row in comparison.rows.items():
        if row.failure:
            raise RuntimeError(f"{remedy}: {row.failure}")
        found = cuecheck.load_audit(out / "audits" / remedy).results["cue-conflict"].estimates
        rows[remedy] = {key: found[key].value for key in ("shape_bias", "control_accuracy")}
        print(remedy, rows[remedy], flush=True)
    common.save("shapes", {"rows": rows})


if __name__ == "__main__":
    main()

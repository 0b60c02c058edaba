"""The watermark gap and shape bias of an ImageNet model, by default the papers' own ResNet-50."""

import argparse

import cuecheck

import common

INTERVAL = {"value", "low", "high"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="timm:resnet50.tv_in1k")
    name = parser.parse_args().model
    audit = cuecheck.audit(
        cuecheck.load_model(name, crop=1),
        common.unpacked("imagenette_val") / "images",
        probes=["watermark", "cue-conflict"],
        settings={"cue-conflict.images": common.unpacked("cue_conflict")},
        quiet=True,
    )
    marked, conflict = audit.results["watermark"], audit.results["cue-conflict"]
    pulls = {label: found.estimates["pull"].value for label, found in marked.classes.items()}
    estimates = {
        "accuracy": audit.accuracy,
        "gap": marked.estimates["gap"],
        "excess": marked.estimates["excess"],
        "shape_bias": conflict.estimates["shape_bias"],
    }
    figures = {
        "model": name,
        **{key: estimate.model_dump(include=INTERVAL) for key, estimate in estimates.items()},
        "verdict": marked.verdict,
        "pulls": {label: pulls[label] for label in sorted(pulls, key=pulls.get, reverse=True)[:3]},
        **{key: conflict.details[key] for key in ("shape_answers", "texture_answers")},
    }
    print(figures)
    common.save("imagenet-model", figures)


if __name__ == "__main__":
    main()

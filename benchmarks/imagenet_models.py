"""The watermark gap and shape bias of three ImageNet models."""

import argparse

import cuecheck

import common

MODELS = ("timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    for name in parser.parse_args().models:
        audit = cuecheck.audit(
            cuecheck.load_model(name, crop=1),
            common.unpacked("imagenette_val") / "images",
            probes=["watermark", "cue-conflict"],
            settings={"cue-conflict.images": common.unpacked("cue_conflict")},
            out=common.OUTPUT / "imagenet-models" / name.replace("/", "-").replace(":", "-"),
            overwrite=True,
            quiet=True,
        )
        marked, conflict = audit.results["watermark"], audit.results["cue-conflict"]
        pulls = {label: j.estimates["pull"].value for label, j in marked.classes.items()}
        print(f"{name}: accuracy {common.written(audit.accuracy)}")
        print(f"  watermark, in {marked.details['font']}: {marked.verdict}")
        for key in ("gap", "excess"):
            print(f"  {key} {common.written(marked.estimates[key])}")
        for label in sorted(pulls, key=pulls.get, reverse=True)[:4]:
            print(f"  pull to {label} {pulls[label]:.3f}, {marked.classes[label].verdict}")
        print(f"  shape bias {common.written(conflict.estimates['shape_bias'])}", flush=True)


if __name__ == "__main__":
    main()

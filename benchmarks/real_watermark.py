"""watermark-aug on an ImageNet model's head: fitted on imagenet_sample, tested on Imagenette."""

import argparse

import cuecheck

import common


def compared(model, target, unlabelled=None):
    return cuecheck.mitigate(
        model,
        common.unpacked("imagenet_sample") / "images",
        test=common.unpacked("imagenette_val") / "images",
        unlabelled=unlabelled,
        remedies=["watermark-aug"],
        probes=["watermark"],
        settings={"train.copies": 1, "watermark-aug.target": target},
        allow=["background"],  # so that no helper model gives a second opinion on the photographs
        quiet=True,
    )


def figures(row):
    cell = row.measures["watermark.gap"]
    change = cell.change.model_dump(include={"value", "low", "high"})
    return {"accuracy": row.accuracy.value, "gap": cell.value, "change": change}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Its name in timm.")
    name = parser.parse_args().model
    model = cuecheck.load_model(f"timm:{name}", crop=1)
    comparison = compared(model, "model", common.unpacked("bar") / "unusual.csv")
    rows = {remedy: figures(row) for remedy, row in comparison.rows.items()}
    for target in ("labels", "model"):
        rows[target] = figures(compared(model, target).rows["watermark-aug"])
    common.save(name, {"unlabelled": comparison.production.images, "rows": rows})


if __name__ == "__main__":
    main()

"""watermark-aug on ResNet-18's 1,000-way head: tuned on imagenet_sample, tested on Imagenette."""

import argparse

import cuecheck

import common


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("model", "labels"), default="model")
    comparison = cuecheck.mitigate(
        cuecheck.load_model("timm:resnet18.a1_in1k", crop=1),
        common.unpacked("imagenet_sample") / "images",
        test=common.unpacked("imagenette_val") / "images",
        remedies=["watermark-aug"],
        probes=["watermark"],
        settings={"train.copies": 2, "watermark-aug.target": parser.parse_args().target},
        out=common.OUTPUT / "real-watermark",
        overwrite=True,
    )
    for name, row in comparison.rows.items():
        cell, stages = row.measures["watermark.gap"], row.training.stages if row.training else []
        print(
            f"{name}: accuracy {common.written(row.accuracy)}; gap {cell.value:.3f}, change "
            f"{common.written(cell.change)}, {cell.verdict}; "
            f"trained in {sum(stage.seconds for stage in stages):.1f} s"
        )


if __name__ == "__main__":
    main()

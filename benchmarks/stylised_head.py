"""Accuracy on stylised Imagenette of a frozen ResNet-18, by what its head was fitted on."""

import torch

import cuecheck
from cuecheck.models import heads
from cuecheck.workflows.make import run_make

import common

SIZE = 128
SPLITS = ["train"] * 25 + ["val"] * 5 + ["test"] * 20  # of each class's 50 images


def manifest():
    rows = [
        f"{file},{folder.name},{split}"
        for folder in sorted((common.unpacked("imagenette_val") / "images").iterdir())
        for file, split in zip(sorted(folder.iterdir()), SPLITS, strict=True)
    ]
    (path := common.OUTPUT / "imagenette.csv").write_text("\n".join(["path,label,split", *rows]))
    return path


def main():
    plain, stylised, out = manifest(), common.OUTPUT / "stylised", common.OUTPUT / "stylised-head"
    quietly = {"overwrite": True, "quiet": True}
    run_make("stylized", stylised, {"stylized.data": plain, "stylized.size": SIZE}, **quietly)
    comparison = cuecheck.mitigate(
        cuecheck.load_model("timm:resnet18.a1_in1k", size=SIZE, crop=1),
        cuecheck.load_images(plain, split="train"),
        test=stylised / "test.csv",
        remedies=["stylize"],
        probes=["watermark"],  # one is needed, and this is cheap
        settings={"train.head": "new", "train.copies": 2},
        out=out,
        **quietly,
    )
    accuracies = {name: row.accuracy.value for name, row in comparison.rows.items()}
    model = cuecheck.load_model(out / "models" / "erm")
    torch.manual_seed(0)
    model.module.get_submodule(heads.find_head(model)).reset_parameters()
    model, test = common.bound(model, stylised / "test.csv")
    answers = common.fresh_run().predict(model, test)["prediction"]
    accuracies["random"] = float((answers == test.table["label"]).mean())
    print(accuracies)
    common.save("stylised-head", accuracies)


if __name__ == "__main__":
    main()

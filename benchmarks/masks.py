"""IoU of the automatic masks with the Oxford-IIIT Pet trimaps, whose border is ignored."""

import numpy as np
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.engine.loading import check_images
from cuecheck.probing.object_masks import DEFAULT_MODEL, load_masker, with_automatic_masks

import common

SPEC = InputSpec((224, 224))
COLUMNS = {"path": "file", "label": "breed"}


def main():
    manifest, run = common.unpacked("pets") / "labels.csv", common.fresh_run()
    animal, border = (
        cuecheck.load_images(manifest, split="all", columns=COLUMNS, mask_values=[value])
        for value in (1, 3)
    )
    data, _ = check_images(animal, False, run.cache, run.progress)
    found, _ = with_automatic_masks(load_masker(DEFAULT_MODEL, SPEC), data, run)
    rows = range(len(data))
    truth, ignored, ours = (
        source.masks(rows, SPEC, "object") for source in (animal, border, found)
    )
    centre = torch.zeros_like(ours)
    centre[..., 28:-28, 28:-28] = True
    for name, masks in (("automatic", ours), ("the proxy's centre", centre)):
        both, either = ((m & ~ignored).sum((1, 2, 3)) for m in (masks & truth, masks | truth))
        iou = (both / either.clamp_min(1)).numpy()
        error = 1.96 * iou.std(ddof=1) / np.sqrt(len(iou))
        print(f"{name}: mean IoU {iou.mean():.3f} ± {error:.3f} on {len(iou)} photos")
        print(f"  median {np.median(iou):.3f}; {(iou < 0.5).sum()} below 0.5")


if __name__ == "__main__":
    main()

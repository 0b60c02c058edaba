"""IoU of the automatic masks with the Oxford-IIIT Pet trimaps, whose border is ignored.

The method was tuned on the training split, so it is measured on the test split.
"""

import numpy as np
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.engine.loading import check_images
from cuecheck.probing.backbone import DEFAULT_MODEL, load_backbone
from cuecheck.probing.object_masks import with_automatic_masks, with_maps

import common

SPEC = InputSpec((224, 224))
COLUMNS = {"path": "file", "label": "breed"}


def each_image_alone(patches):
    """The baseline: likeness to the image's most attended 20%, less that to its least 30%."""
    order = patches.attention.argsort(1, descending=True)
    ranked = patches.features.gather(1, order[..., None].expand_as(patches.features))
    thing, rest = (part.mean(1, keepdim=True) for part in (ranked[:, :39], ranked[:, -59:]))
    likeness = torch.cosine_similarity
    return likeness(patches.features, thing, 2) - likeness(patches.features, rest, 2)


def main():
    manifest, run = common.unpacked("pets") / "labels.csv", common.fresh_run()
    animal, border = (
        cuecheck.load_images(manifest, split="test", columns=COLUMNS, mask_values=[value])
        for value in (1, 3)
    )
    data, _ = check_images(animal, False, run.cache, run.progress)
    backbone, rows = load_backbone(DEFAULT_MODEL, "", run), range(len(data))
    found, _ = with_automatic_masks(backbone, data)
    alone = with_maps(data, "object", each_image_alone(backbone.patches(data)))
    truth, ignored, ours, plain = (
        source.masks(rows, SPEC, "object") for source in (animal, border, found, alone)
    )
    centre, figures = torch.zeros_like(ours), {}
    centre[..., 28:-28, 28:-28] = True
    for name, masks in (("automatic", ours), ("each image alone", plain), ("centre", centre)):
        both, either = ((m & ~ignored).sum((1, 2, 3)) for m in (masks & truth, masks | truth))
        iou = (both / either.clamp_min(1)).double().numpy()
        error = 1.96 * iou.std(ddof=1) / np.sqrt(len(iou))
        figures[name] = {"iou": iou.mean(), "error": error, "below_half": int((iou < 0.5).sum())}
        print(name, figures[name])
    common.save("masks", {"photographs": len(data), "methods": figures})


if __name__ == "__main__":
    main()

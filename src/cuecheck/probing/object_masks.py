"""Object masks without annotation, from DINOv2's attention and patch features."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier

DEFAULT_MODEL = "facebook/dinov2-small"

_SIDE = 224
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MOST_ATTENDED, _LEAST_ATTENDED = 0.2, 0.3


class Objectness(nn.Module):
    """A number for each patch, above zero where it is more like the object than the background.

    The patches that the class token attends to most stand for the object, and those it attends
    to least for the background.
    """

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        images = functional.interpolate(images, (_SIDE, _SIDE), mode="bilinear", antialias=True)
        output = self.backbone(images, output_attentions=True)
        count = (_SIDE // self.backbone.config.patch_size) ** 2
        patches = output.last_hidden_state[:, -count:]
        order = output.attentions[-1][:, :, 0, -count:].mean(1).argsort(1, descending=True)
        ranked = patches.gather(1, order[..., None].expand_as(patches))
        thing = ranked[:, : round(_MOST_ATTENDED * count)].mean(1, keepdim=True)
        stuff = ranked[:, -round(_LEAST_ATTENDED * count) :].mean(1, keepdim=True)
        likeness = functional.cosine_similarity
        return likeness(patches, thing, dim=2) - likeness(patches, stuff, dim=2)


def load_masker(name: str, spec: InputSpec) -> Classifier:
    """As a `Classifier` with an output for each patch, so that `Run` batches and caches it."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "Automatic masks need the transformers library. Run: pip install transformers"
        ) from error
    try:
        backbone = transformers.AutoModel.from_pretrained(
            name, attn_implementation="eager", use_kernels=False, trust_remote_code=False
        )
    except Exception as error:
        raise InputError(
            f"{name} cannot be loaded for automatic masks ({brief(error)}). Without a network, "
            "copy the model to a folder and name that with background.mask_model."
        ) from error
    masker = Classifier(Objectness(backbone.eval().requires_grad_(False)))
    # Framed as the audited model frames its images, so that the masks line up.
    framing = replace(spec, mean=_MEAN, std=_STD, channels="rgb")
    masker = masker.variant(spec=framing)
    masker.source = name
    return masker


def with_automatic_masks(masker: Classifier, data: ImageSet, run: Run) -> tuple[ImageSet, Arrays]:
    """`data` carrying object masks, and the `coverage` of each."""

    def work(rows: Index, batch: Batch) -> Arrays:
        scores = run.logits(masker, batch.images).cpu()
        coverage = _marked(scores, masker.spec).float().mean((1, 2, 3))
        return {"scores": scores.numpy(), "coverage": coverage.numpy()}

    found = run.map(masker, data, work, "object masks")
    scores = dict(zip(data.table["id"].tolist(), torch.from_numpy(found["scores"]), strict=True))

    def maker(rows: Table, spec: InputSpec) -> Tensor:
        return _marked(torch.stack([scores[image] for image in rows["id"].tolist()]), spec)

    digests = np.array([fingerprint(row) for row in found["scores"]])
    return data.with_mask(OBJECT, digests, maker), found


def _marked(scores: Tensor, spec: InputSpec) -> Tensor:
    side = round(scores.shape[1] ** 0.5)
    smooth: Tensor = functional.interpolate(
        scores.view(-1, 1, side, side), spec.shape, mode="bilinear"
    )
    return smooth > 0

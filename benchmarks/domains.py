"""SWAD, DAFT and FRR against plain training on real domains, each of which is left out in turn.

To fit a CPU, the frozen layers run once. `mitigate` is given their activations in place of
pictures, and the layers above them as the model. The teacher is a head on DINOv2's features, so
DAFT's attack moves those features, where the paper's moves pixels.
"""

import argparse
import math

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import chunks
from cuecheck.engine.loading import check_images
from cuecheck.probing import backbone

import common

STUDENT, STUDENT_SIDE, TEACHER_SIDE = "mobilenetv3_small_100.lamb_in1k", 128, 168
ACTIVATIONS, FEATURES = (96, 4, 4), 768
STUDENT_SHAPE, TEACHER_SHAPE = (32, 32), (28, 28)  # of the pictures that hold those
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# As in DomainBed: frozen batch norms, a constant rate, and the best check on validation images.
PROTOCOL = {
    "train.layers": "all",
    "train.norms": "frozen",
    "train.schedule": "constant",
    "train.select": "accuracy",
    "train.batch_size": 32,
    "train.learning_rate": 5e-4,
}
REMEDIES = ("swad", "distil", "daft", "frr", "frr-daft")
TEACHING = {"teacher": f"{__file__}:teacher", "temperature": 2}


class Activations(ImageSet):
    """Gives each model the activations that it takes, in the shape of a picture."""

    def __init__(self, images, by_shape):
        table = images.table.with_columns(row=np.arange(len(images)))
        super().__init__(images.source, images.class_names, table)
        self.attribute_values, self.by_shape = images.attribute_values, by_shape

    def _pixels(self, rows, spec):
        values = self.by_shape[spec.shape][rows["row"]]
        spare = 3 * math.prod(spec.shape) - values.shape[1]
        return functional.pad(values, (0, spare)).view(-1, 3, *spec.shape)


class Pointwise(nn.Conv2d):
    """A 1 × 1 convolution as a matrix product, which a CPU trains faster on so small a map."""

    def forward(self, maps):
        return functional.linear(maps.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(
            -1, 1
        )


class Unpacked(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape = shape

    def forward(self, pictures):
        values = pictures.flatten(1)[:, : math.prod(self.shape)].unflatten(1, self.shape)
        return values.movedim(1, -1).contiguous().movedim(-1, 1)  # with the channels last


def student():
    """The frozen layers, and a classifier of their activations: the last block and all above it."""
    whole = timm.create_model(STUDENT, pretrained=True).eval()
    *early, late, last = whole.blocks
    frozen = nn.Sequential(whole.conv_stem, whole.bn1, *early, *late[:-1])
    top = whole.global_pool, whole.conv_head, whole.act2, whole.flatten
    tail = nn.Sequential(
        Unpacked(*ACTIVATIONS), late[-1], last, *top, nn.Linear(whole.head_hidden_size, 2)
    )
    for layer in tail.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            layer.__class__ = Pointwise
    return frozen, cuecheck.Classifier(tail, size=STUDENT_SHAPE)


def teacher():
    """Like the student, it has two outputs, so that `mitigate` fits it a head of its own."""
    head = nn.Sequential(Unpacked(FEATURES), nn.Linear(FEATURES, 2))
    return cuecheck.Classifier(head, size=TEACHER_SHAPE, mean=0.5, std=1 / 16)


def teachers_features():
    """The class token and the patches' mean, scaled into 0 to 1, where an attack keeps pixels."""
    network = backbone.load_network(backbone.DEFAULT_MODEL).transformer
    network.set_input_size(TEACHER_SIDE)

    def features(images):
        tokens = network.forward_features(images)
        return 0.5 + torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) / 64

    return features


def computed_once(images, name, side, build):
    """No label is read, so every seed and held-out domain may share these."""
    file = common.UNPACKED / f"{name}-{side}-{images.fingerprint()[:12]}.npy"
    if not file.exists():
        network, spec = build(), InputSpec((side, side), squash=True)
        mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
        batches = (images.load(rows, spec) for rows in chunks(np.arange(len(images)), 32))
        with torch.inference_mode():
            rows = [network((batch.images - mean) / std).flatten(1) for batch in batches]
        np.save(file, torch.cat(rows).numpy())
    return torch.from_numpy(np.load(file))


def activations(name, frozen):
    run, listed = common.fresh_run(), cuecheck.load_images(common.unpacked(name) / "all.csv")
    images, _ = check_images(listed, False, run.cache, run.progress)
    by_shape = {
        STUDENT_SHAPE: computed_once(images, STUDENT, STUDENT_SIDE, lambda: frozen),
        TEACHER_SHAPE: computed_once(images, "dinov2-small", TEACHER_SIDE, teachers_features),
    }
    return Activations(images, by_shape)


def summary(row):
    if row.failure:
        raise SystemExit(row.failure)
    means = ("accuracy", "difference", "training_domains_accuracy")
    return {name: getattr(row, name).seeds for name in means} | {
        "domains": {name: held.accuracy.seeds for name, held in row.domains.items()},
        "notes": {name: held.chosen[0].training.notes for name, held in row.domains.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["pacs", "office_caltech"])
    parser.add_argument("--seed", type=int, default=0, help="Settings were chosen with 100.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    frozen, tail = student()
    images = activations(options.data, frozen)
    settings = PROTOCOL | {"train.steps": options.steps, "train.seeds": options.seeds}
    settings |= dict.fromkeys(("distil", "daft", "frr-daft"), TEACHING)
    record = cuecheck.mitigate(
        tail,
        images,
        leave_one_domain_out=True,
        remedies=REMEDIES,
        settings=settings,
        seed=options.seed,
        device="cpu",
    )
    rows = {name: summary(row) for name, row in record.rows.items()}
    common.save(options.data, {"images": len(images), "steps": options.steps, "rows": rows})


if __name__ == "__main__":
    main()

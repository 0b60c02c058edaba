"""Torch and Hugging Face datasets, against the same images read from files."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cuecheck import Classifier, InputError, load_images
from cuecheck.core.spec import InputSpec
from cuecheck.data.pooling import values_of
from cuecheck.engine.loading import check_images
from cuecheck.probing.binding import bind

import helpers

SPEC = InputSpec((32, 32))
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def pixels(data):
    return data.load(range(len(data)), SPEC).images


PICTURES = [Image.fromarray(pixels) for pixels in PIXELS]
LABELS = [0, 0, 1, 2]


def checked(source, skip=False, **options):
    run = helpers.quiet_run()
    return check_images(load_images(source, **options), skip, run.cache, run.progress)[0]


def labels(data):
    return [data.class_names[label] for label in data.table["label"]]


def outputs(data):
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3)), size=32)
    return bind(model, data, False).data.table["label"].tolist()


def folder(names=("ant", "bee", "cat"), **options):
    for number, (picture, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
        Path("d", names[label]).mkdir(parents=True, exist_ok=True)
        picture.save(f"d/{names[label]}/{number}.png")
    return ImageFolder("d", **options)


def hub(**more):
    data = datasets.Dataset.from_dict({"image": PICTURES, "label": LABELS, **more})
    return data.cast_column("label", datasets.ClassLabel(names=["zebra", "ant", "bee"]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TensorDataset(IMAGES, torch.tensor(LABELS)),
        lambda: TensorDataset(IMAGES.double(), torch.eye(3)[LABELS]),
        lambda: list(zip(PICTURES, LABELS, strict=True)),
        lambda: [{"Img": x, "target": np.int8(y)} for x, y in zip(PIXELS, LABELS, strict=True)],
        folder,
        lambda: folder(transform=transforms.ToTensor()),
        lambda: ConcatDataset([Subset(folder(), [0, 1]), Subset(folder(), [2, -1])]),
        hub,
        lambda: hub().with_format("torch"),
        lambda: hub().with_transform(lambda batch: batch),
        lambda: datasets.DatasetDict(test=hub()),
    ],
)
def test_a_dataset_keeps_its_pixels_and_its_class_numbers(make):
    data = checked(make())
    assert torch.equal(pixels(data), IMAGES)
    assert outputs(data) == LABELS


def test_classes_are_named_as_the_dataset_names_them():
    assert labels(load_images(hub())) == ["zebra", "zebra", "ant", "bee"]
    assert labels(load_images(folder())) == ["ant", "ant", "bee", "cat"]
    assert labels(load_images(folder(target_transform=lambda y: 2 - y))) == ["2", "2", "1", "0"]


def test_a_numbered_folder_is_its_number_wherever_torchvision_sorts_it():
    data = load_images(folder(("1", "10", "2")))
    assert (labels(data), data.class_order) == (["1", "1", "10", "2"], ())


def test_an_image_keeps_its_id_in_any_subset():
    whole = TensorDataset(IMAGES, torch.tensor(LABELS))
    part = load_images(Subset(Subset(whole, [3, 1, 2]), [2, 0]))
    assert part.table["id"].tolist() == load_images(whole).table["id"][[2, 3]].tolist()
    assert checked(folder()).fingerprint() == checked("d").fingerprint()


def test_other_fields_are_attributes_units_splits_and_masks():
    mask = np.zeros((32, 32), np.uint8)
    mask[:8] = 255
    more = {"site": [0, 1, 1, 0], "who": list("ppqr"), "split": ["test"] * 3 + ["train"]}
    source = hub(**more, mask=[Image.fromarray(mask)] * 4)
    source = source.cast_column("site", datasets.ClassLabel(names=["north", "south"]))
    data = checked(source, split="test", columns={"unit": "who"})
    assert values_of(data, "site") == ["north", "south", "south"]
    assert len(set(data.table["unit"])) == 2
    assert np.array_equal(data.masks([1], SPEC, "object")[0, 0], mask > 0)


def test_a_hub_image_is_decoded_as_its_file_would_be():
    Image.fromarray(np.full((32, 32), 32768, np.uint16)).save("deep.png")
    Path("cut.png").write_bytes(Path("deep.png").read_bytes()[:60])
    source = datasets.Dataset.from_dict({"image": ["deep.png", "cut.png"], "label": ["a", "b"]})
    source = source.cast_column("image", datasets.Image())
    with pytest.raises(InputError, match="Dataset, item 1, cannot be read: truncated"):
        checked(source)
    assert pixels(checked(source, skip=True)).unique().tolist() == pytest.approx([0.5], abs=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(folder()), r"Give its \.dataset"),
        (lambda: hub().to_iterable_dataset(), "is a stream"),
        (lambda: datasets.DatasetDict(train=hub(), test=hub()), "splits 'train', 'test'"),
        (lambda: hub().rename_column("label", "breed"), "no field 'label'.*'breed'"),
        (lambda: hub().map(lambda row: {"label": -1}), "the label -1"),
        (lambda: IMAGES, "An array has no labels"),
        (list, "is empty"),
        (lambda: 7, "holds no images"),
        (lambda: TensorDataset(IMAGES), r"where \(image, label\) or a dict is needed"),
        (lambda: TensorDataset(IMAGES, torch.ones(4, 3)), "Multi-label"),
        (lambda: TensorDataset(IMAGES * 255, torch.tensor(LABELS)), "value_range"),
        (lambda: TensorDataset((IMAGES - 0.45) / 0.22, torch.tensor(LABELS)), "take Normalize out"),
        (lambda: folder(transform=transforms.RandomCrop(20)), "differs from one read to the next"),
    ],
)
def test_a_dataset_that_would_mislead_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        checked(make())

import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.cues.watermark import probe
from cuecheck.data.imageset import TensorImages

import helpers


def flat(count, seed, channels):
    """Images of one colour each, which vary only in the first `channels`."""
    colours = torch.full((count, 3), 0.3)
    colours[:, :channels] = torch.rand(count, channels, generator=torch.manual_seed(seed)) * 0.6
    labels = (colours[:, 0] > 0.3).long()
    return TensorImages(colours[..., None, None].repeat(1, 1, 32, 32), labels, ("dim", "red"))


def mitigated(model, **options):
    settings = {"watermark-aug.target": "model", "train.layers": "head", "train.steps": 100}
    return cuecheck.mitigate(
        model,
        flat(16, 0, channels=1),
        val=flat(8, 1, channels=1),
        test=flat(8, 2, channels=1),
        remedies=["watermark-aug"],
        probes=["watermark"],
        settings=settings,
        allow=["background"],  # so that no helper model is loaded
        quiet=True,
        **options,
    )


def test_unlabelled_images_teach_what_the_training_images_do_not_show():
    """In training only ink moves the blue channel, so a head may give up what blue says."""
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[0.0, 0.0, 0.0], [8.0, 0.0, 8.0]])
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), head).eval()
    module[2].running_mean.fill_(0.3)
    model = cuecheck.Classifier(module, ("dim", "red"), size=32, mean=0, std=1)
    images = flat(64, 4, channels=3).load(range(64), model.spec).images
    marked = helpers.edited(probe.Watermark(probe.watermark_ink((32, 32))[0]), images)

    def error(out, **options):
        notes = mitigated(model, out=out, **options).rows["watermark-aug"].training.notes
        fixed = cuecheck.load_model(f"{out}/models/watermark-aug")
        return float((fixed(marked) - model(images)).detach().var(1).mean()), notes

    alone, _ = error("alone")
    helped, notes = error("helped", unlabelled=flat(48, 3, channels=3))
    assert "It also learned from 48 unlabelled images." in notes
    assert helped < alone / 3


def test_a_model_that_does_not_know_the_task_cannot_be_its_own_teacher():
    with pytest.raises(cuecheck.InputError, match="target=model needs a model that knows"):
        mitigated("builtin:small-cnn")

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.training import context

CLASSES = ("dim", "red")


def flat(count, seed):
    """Images of one colour each, which differ only in how red they are."""
    colours = torch.full((count, 3), 0.3)
    colours[:, 0] = 0.6 * torch.rand(count, generator=torch.Generator().manual_seed(seed))
    labels = (colours[:, 0] > 0.3).long()
    return TensorImages(colours[..., None, None].repeat(1, 1, 32, 32), labels, CLASSES)


def mitigated(model, **options):
    training = {"layers": "head", "steps": 100, "copies": 2, "balance": "classes"}
    return cuecheck.mitigate(
        model,
        flat(16, 0),
        val=flat(16, 1),
        test=flat(40, 2),
        remedies=["watermark-aug"],
        probes=["watermark"],
        settings={"watermark-aug.target": "model", "train": training},
        allow=["background"],  # so that no helper model is loaded
        quiet=True,
        **options,
    )


def test_the_model_teaches_itself_on_unlabelled_images_too(monkeypatch):
    head = nn.Linear(3, 2, bias=False)  # it reads the reddest pixel, which white ink raises
    head.weight.data = torch.tensor([[-4.0, 0.0, 0.0], [4.0, 0.0, 0.0]])
    module = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), head).eval()
    module[2].running_mean.fill_(0.3)
    model = cuecheck.Classifier(module, CLASSES, size=32, mean=0, std=1)
    samplings, fit = [], context.fit
    monkeypatch.setattr(
        context, "fit", lambda *a, **given: samplings.append(given["sampling"]) or fit(*a, **given)
    )
    rows = mitigated(model, unlabelled=flat(48, 3)).rows
    before, after = (rows[n].measures["watermark.gap"].value for n in ("original", "watermark-aug"))
    assert before > 0.25 > 2 * after
    assert rows["watermark-aug"].accuracy.value >= 0.9
    assert "It also learned from 48 unlabelled images." in rows["watermark-aug"].training.notes
    np.testing.assert_array_equal(samplings[-1].weights, np.ones(16 + 48))


def test_a_model_that_does_not_know_the_task_cannot_be_its_own_teacher():
    with pytest.raises(cuecheck.InputError, match="target=model needs a model that knows"):
        mitigated("builtin:small-cnn")

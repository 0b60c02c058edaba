"""`auto` with no hints, on heads whose features hold both the object and a cue."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.workflows.mitigation import auto, expecting
from cuecheck.workflows.mitigation.trainer import Trainer

import photos

TRAIN, TEST = range(40), range(40, 60)


class Network(nn.Module):
    """Its features are the blob's three scores, and the sign of a blur and of a frame."""

    def __init__(self, blur=0.0, frame=0.0):
        super().__init__()
        self.readers = nn.ModuleList(map(photos.Reader, (None, "blur", "frame")))
        self.mixing, self.head = nn.Linear(5, 5, bias=False), nn.Linear(5, 3, bias=False)
        self.mixing.weight.data = torch.eye(5)
        cues = torch.tensor([[0, 0], [blur, 0], [0, frame]])
        self.head.weight.data = torch.cat([torch.eye(3), cues], 1)

    def forward(self, x):
        blob, *cued = (reader(x) for reader in self.readers)
        return self.head(self.mixing(torch.cat([blob, *((c - blob)[:, 1:2] for c in cued)], 1)))


def part(data, numbers):
    return data.select(np.isin(np.arange(len(data)) % 60, numbers))


def mitigate(network, data, monkeypatch, **options):
    saved = {}
    monkeypatch.setattr(Trainer, "save", lambda _, model, name: saved.update({str(name): model}))
    model = cuecheck.Classifier(network, photos.CLASSES, size=photos.SIDE)
    options = {"probes": ["border", "capture"], "allow": ["colour", "watermark"], **options}
    return cuecheck.mitigate(model, part(data, TRAIN), test=part(data, TEST), **options), saved


def pull(model, cue, label):
    """Of the planted cue itself, on test images of the other classes."""
    others = [row for row in range(180) if row % 60 in TEST and row // 60 != label]
    plain, cued = (
        model(data.load(others, model.spec).images).argmax(1)
        for data in (photos.images(), photos.images(cue, on=(0, 1, 2)))
    )
    return float((cued == label).float().mean() - (plain == label).float().mean())


def test_two_cues_are_found_and_equalised_at_once(monkeypatch, capsys):
    data, network = photos.images("blur", also=("frame", 2)), Network(blur=1.0, frame=1.0)
    found, saved = mitigate(network, data, monkeypatch)
    training = found.rows["auto"].training
    assert (found.advice, found.recommended) == ("ship", "auto"), found.advice_reason
    assert (training.edits, training.afresh) == (["border", "capture"], True)
    original = cuecheck.Classifier(network, size=photos.SIDE)
    for cue, label in (("blur", 1), ("frame", 2)):
        assert pull(original, cue, label) > 0.4
        assert pull(saved["auto"], cue, label) <= 0.1
    printed = capsys.readouterr().err
    assert re.search(r"Expected +about \d+ \w+.*\n +and \d+ \w+ more if auto finds", printed)
    assert "Searching the result for shortcuts" in printed


def test_a_sound_model_is_left_alone_and_nothing_is_saved_as_auto(monkeypatch):
    found, saved = mitigate(Network(), photos.images(), monkeypatch, out="out", quiet=True)
    assert (found.advice, found.recommended, list(saved)) == ("ship", "original", ["erm"])
    assert "found no shortcut" in found.untreated["auto"]
    assert not Path("out/audits/auto").exists()


@pytest.mark.parametrize(("layers", "tuned"), [(None, ["last-stage"]), ("head", [])])
def test_a_gap_leads_to_the_last_stage_unless_layers_are_named(monkeypatch, layers, tuned):
    monkeypatch.setattr(auto, "_SHIFT_LEFT", -1)  # so that any treated cue leaves a gap
    settings = {"auto.lle": False, "train.steps": 50} | ({"train.layers": layers} if layers else {})
    data = photos.images("frame", on=(2,))
    options = {"settings": settings, "probes": "border", "quiet": True}
    found, _ = mitigate(Network(frame=1.0), data, monkeypatch, **options)
    stages = found.rows["auto"].training.stages
    assert [stage.layers for stage in stages if stage.layers != "head"] == tuned
    assert not any(stage.layers != "head" and not stage.extra for stage in stages)


def test_the_expected_time_counts_a_frozen_backbone_that_runs_at_every_step(monkeypatch):
    def expected(remedy):
        with pytest.raises(KeyboardInterrupt) as stopped:
            mitigate(Network(), photos.images(), monkeypatch, remedies=[remedy], settings=settings)
        return stopped.value.args[0]

    def stop(seconds):
        raise KeyboardInterrupt(seconds)

    monkeypatch.setattr(expecting, "pace_of", lambda *_: 1.0)
    monkeypatch.setattr(expecting, "duration", stop)
    settings = {"train.layers": "head", "train.steps": 100, "train.batch_size": 10}
    assert expected("augmix") - expected("mixup") == pytest.approx(2 * 100 * 10)

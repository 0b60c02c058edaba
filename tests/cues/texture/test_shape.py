"""A model that reads texture is told from one that reads shape, and can be made into one."""

from pathlib import Path

import torch
from torch import nn

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.synthetic.textured_shapes import TexturedShapes


def test_auto_finds_the_texture_shortcut_and_stylises_it_away():
    splits = TexturedShapes(train=1000, val=96, test=240).make(0).in_memory().splits
    comparison = cuecheck.mitigate(
        "builtin:small-cnn",
        splits["train"],
        val=splits["val"],
        test=splits["test"],
        probes=["cue-conflict", "shape-dimensions"],
        settings={"train.steps": 250, "train.copies": 2, "auto.lle": False, "auto.rounds": 1},
        allow=["background", "colour", "watermark"],
        out="fixes",
        quiet=True,
    )
    assert comparison.untreated == {}
    assert comparison.rows["auto"].training.edits == ["texture"]
    assert "more by shape than the baseline" in Path("fixes/report.html").read_text("utf-8")
    plain, fixed = (cuecheck.load_audit(f"fixes/audits/{name}").results for name in ("erm", "auto"))
    assert plain["cue-conflict"].estimates["shape_bias"].high < 0.2
    assert fixed["cue-conflict"].estimates["shape_bias"].low > 0.6
    before, after = (results["shape-dimensions"].estimates for results in (plain, fixed))
    assert after["shape_score"].low > before["shape_score"].high
    assert after["texture_score"].high < before["texture_score"].low


def test_a_head_with_few_labels_learns_to_ignore_the_feature_that_styles_move():
    """The two features are the left half's lead in brightness, and the mean colour."""

    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2)
            self.head.weight.data = torch.tensor([[0.1, 0.1], [-0.1, -0.1]])

        def forward(self, x):
            lead = x[..., :16].mean((1, 2, 3)) - x[..., 16:].mean((1, 2, 3))
            return self.head(10 * torch.stack([lead, (x[:, 0] - x[:, 2]).mean((1, 2))], 1))

    sign = torch.tensor([1.0, -1]).repeat(8).view(-1, 1, 1, 1)
    halves = torch.tensor([0.15, -0.15]).repeat_interleave(16)
    images = 0.5 + sign * (halves + torch.tensor([0.05, 0, -0.05]).view(3, 1, 1))
    data, test = (
        TensorImages(images + 0.01 * torch.randn(16, 3, 32, 32), torch.arange(16) % 2, "ab")
        for _ in range(2)
    )
    comparison = cuecheck.mitigate(
        cuecheck.Classifier(Halves(), ["a", "b"], size=32),
        data,
        test=test,
        remedies=["stylize"],
        probes=["texture"],
        settings={"train.layers": "head", "train.steps": 150, "stylize.restraint": 0.01},
        out="fixes",
        quiet=True,
    )
    assert "matched the starting model" in comparison.rows["stylize"].training.notes[0]
    fixed = cuecheck.load_model("fixes/models/stylize")
    red = torch.tensor([0.2, 0, -0.2]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    assert Halves()(0.5 - halves * 0.8 + red).argmax() == 0
    assert fixed(0.5 - halves * 0.8 + red).argmax() == 1

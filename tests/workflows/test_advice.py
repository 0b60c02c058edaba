"""How `mitigate` ends: the original's row, retests, the recommendation and the advice."""

import copy
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck import plugins
from cuecheck.cli.options import MitigateOptions
from cuecheck.core.errors import NothingToTreatError
from cuecheck.cues.border.probe import ShuffledTiles
from cuecheck.data.imageset import TensorImages
from cuecheck.edits.base import Together
from cuecheck.engine.run import Run
from cuecheck.probing.probe import Cause, Equaliser, Found
from cuecheck.report.comparison.building import Entry
from cuecheck.results.production import Production
from cuecheck.training.context import Unconditional
from cuecheck.workflows.audit import examine
from cuecheck.workflows.compare import compare_entries
from cuecheck.workflows.mitigation.sources import to_collect
from cuecheck.workflows.mitigation.trainer import Trainer
from cuecheck.workflows.request import Request

import helpers
import photos

ROWS = ("erm", "original", "blind", "idle")


class Network(nn.Module):
    """Its head adds the blob's three scores and `weight` times the sign of a frame."""

    def __init__(self, weight):
        super().__init__()
        self.blob, self.framed = photos.Reader(), photos.Reader("frame")
        self.head = nn.Linear(4, 3, bias=False)
        self.head.weight.data = torch.cat([torch.eye(3), torch.tensor([[0.0], [weight], [0]])], 1)

    def forward(self, x):
        blob = self.blob(x)
        return self.head(torch.cat([blob, (self.framed(x) - blob)[:, 1:2]], 1))


@dataclass(frozen=True)
class Blind(Unconditional):
    """Stops reading the frame."""

    def apply(self, model, context, run):
        module = copy.deepcopy(model.module)
        module.head.weight.data[:, 3] = 0
        return model.variant(module=module)


@dataclass(frozen=True)
class Idle(Unconditional):
    """Changes nothing, and suggests remedies."""

    def apply(self, model, context, run):
        context.record.suggests = ["blind", "group-dro"]
        return model


@pytest.fixture(scope="module", autouse=True)
def remedies(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUECHECK_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, kind in (("blind", Blind), ("idle", Idle)):
            patch.setitem(plugins.REGISTRY, name, plugins.Plugin(name, 1, kind))
        yield


def part(start, stop):
    data = photos.images("frame")
    return data.select(np.isin(np.arange(len(data)) % 60, range(start, stop)))


def mitigate(weight, remedies, out, val=(10, 35), test=(35, 60), **options):
    return cuecheck.mitigate(
        cuecheck.Classifier(Network(weight), photos.CLASSES, size=photos.SIDE),
        part(0, val[0]),
        val=part(*val),
        test=part(*test),
        remedies=remedies,
        probes="border",
        settings={"train.steps": 1},
        out=out,
        quiet=True,
        **options,
    )


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """A run on a model that goes by the frame. `idle` brings in `blind`."""
    out, examined = tmp_path_factory.mktemp("fixed") / "fixes", []
    with pytest.MonkeyPatch.context() as patch:
        plain = Trainer.examine
        patch.setattr(Trainer, "examine", lambda t, m, *a: examined.append(m) or plain(t, m, *a))
        return mitigate(1.0, "idle", out), out, examined


def entries(out, names=ROWS):
    folders = {name: out / "audits" / name for name in names}
    return {
        name: Entry([cuecheck.load_audit(folder)], [cuecheck.load_audit(folder / "validation")])
        for name, folder in folders.items()
    }


def test_a_fix_is_shipped_and_shown_beside_the_original(fixed):
    found, out, _ = fixed
    assert (found.advice, found.recommended, found.baseline) == ("ship", "blind", "erm")
    assert list(found.rows) == ["erm", "original", "idle", "blind"]
    assert sorted(folder.name for folder in (out / "models").iterdir()) == ["blind", "erm", "idle"]
    assert "Left out group-dro" in found.warnings[0]
    (cue,) = found.retests.values()
    before, after = cue.rows["original"], cue.rows["blind"]
    assert (before.pull.low > 0.1, abs(after.pull.value) < 0.1) == (True, True)
    assert (after.verdict, cue.rows["erm"].verdict != "reduced") == ("reduced", True)
    assert after.recall["benign"].value > before.recall["benign"].value
    for example in cue.examples:
        assert example.answers["original"][0] == example.label != example.answers["original"][1]
        assert example.answers["blind"][1] == example.label
    assert (found.rows["original"].verdict, found.rows["blind"].shortcuts) == ("relies", [])
    assert str(out / "models" / "blind") in found.next_command


def test_the_same_weights_are_unchanged_and_audited_once(fixed):
    found, out, examined = fixed
    assert len(examined) == 2 * 3
    assert found.rows["idle"].same_as == "original"
    assert [cue.rows["idle"].verdict for cue in found.retests.values()] == ["unchanged"]
    alone = compare_entries(entries(out, ("original", "idle")), "original")
    assert {cell.verdict for cell in alone.rows["idle"].measures.values()} == {"unchanged"}
    assert alone.rows["idle"].balanced_accuracy_change.high == 0
    assert "seed" not in " ".join([alone.reason, *alone.notes])


def test_the_saved_audits_give_the_same_comparison_and_pictures_can_be_removed(fixed):
    found, out, _ = fixed
    again = cuecheck.compare(*(out / "audits" / name for name in found.rows), out="again")
    own = {"warnings": True, "rows": {"__all__": {"link"}}}
    assert again.model_dump(exclude=own) == found.model_dump(exclude=own)
    assert cuecheck.compare(out / "audits/erm", out / "audits/blind").advice is None
    folder = Path(shutil.copytree(out, "copy"))
    page = (folder / "report.html").read_text("utf-8")
    assert page.count("<img") == Path("again/report.html").read_text("utf-8").count("<img") == 6
    done = helpers.command("report", folder, "--fail-on", "amplified")
    assert (done.exit_code, done.stdout.split()[:3]) == (0, ["ship", "Ship", "“blind”."])
    assert (folder / "report.html").read_text("utf-8").count("<img") == 6
    assert re.search("<h2>(.*?)</h2>", page)[1] == "Ship “blind”."
    assert helpers.command("report", folder, "--no-images").exit_code == 0
    assert "<img" not in (folder / "report.html").read_text("utf-8")
    assert not [*folder.rglob("*examples.npz")]
    assert cuecheck.load_comparison(folder) == found


def _fresh_shortcut(audit, original):
    audit.shortcuts, audit.verdict = original.shortcuts, "relies"


def _pull_remains(audit, original):
    audit.arrays["retests/0.npz"] = original.arrays["retests/0.npz"]


def _accuracy_falls(audit, original):
    table = audit.arrays["retests/0.npz"]
    table["clean"][:] = table["edited"][:] = (table["label"] + 1) % 3


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_fresh_shortcut, "still takes a shortcut"),
        (_pull_remains, "still leans on a cue"),
        (_accuracy_falls, "is less accurate than “original”"),
        (lambda audit, _: setattr(audit, "guessing", True), "cannot be told from guessing"),
        (lambda audit, _: setattr(audit.results["border"], "status", "failed"), "probe failed"),
    ],
)
def test_the_test_audit_can_stop_shipping_but_never_chooses(fixed, spoil, reason):
    rows = entries(fixed[1])
    spoil(rows["blind"].audits[0], rows["original"].audits[0])
    options = MitigateOptions(size="72", set={"train.steps": "1"}, out="fixes")
    rows["original"].audits[0].mitigation.command = options.command("net.py:make", "images")
    rows["original"].audits[0].mitigation.out = "fixes"
    found = compare_entries(rows, "erm")
    assert (found.advice, found.recommended) == ("label", "blind")
    assert reason in found.advice_reason
    same = "cuecheck mitigate net.py:make images --set train.steps=1 --size 72 --unlabelled DATA"
    assert found.next_command.splitlines() == [
        f"{same} --out fixes-unlabelled",
        f"{same} --labelled fixes-unlabelled/to_label.csv --out fixes-labelled",
    ]


def test_a_shortcut_that_only_other_images_than_the_tests_show_stops_shipping(fixed):
    rows = entries(fixed[1])
    _fresh_shortcut(rows["blind"].validation[0], rows["original"].validation[0])
    found = compare_entries(rows, "erm")
    assert (found.advice, "on the validation images" in found.advice_reason) == ("label", True)

    rows = entries(fixed[1])
    rows["blind"].audits[0].subject.model.training.left = ["border"]
    assert "flagged by its own search" in compare_entries(rows, "erm").advice_reason


def test_the_list_to_label_is_handed_back_by_a_command_that_runs_as_printed(fixed):
    rows = entries(fixed[1], ("erm", "original"))
    part = rows["original"].audits[0].mitigation
    part.command, part.out = ["cuecheck", "mitigate", "m", "t", "--labelled", "old.csv"], "o"
    part.production = Production(sentence="", model="original", images=9, test_images=9)
    assert "--labelled DATA" in (found := compare_entries(rows, "erm")).next_command
    assert "in place of DATA" in found.next_step
    part.production.to_label = "to_label.csv"
    wanted = "cuecheck mitigate m t --labelled o/to_label.csv --out o-labelled"
    assert compare_entries(rows, "erm").next_command == wanted


def test_giving_up_a_group_shortcut_is_not_taken_for_a_loss_of_accuracy():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 2, bias=False)
            self.head.weight.data = torch.tensor([[-1.0, 0, 0, -5], [1, 0, 0, 5]])

        def forward(self, x):
            return self.head(x.mean((2, 3))[:, [0, 2, 2, 1]] - 0.5)

    def images(count, seed):
        """Red agrees with the label 83% of the time, and green, which shows the site, 93%."""
        draw, labels = np.random.default_rng(seed), np.arange(count) % 2
        red, green = (np.where(draw.random(count) < p, labels, 1 - labels) for p in (0.83, 0.93))
        colours = torch.tensor(np.stack([red, green, draw.random(count)], 1)).float()
        pixels = (0.3 + 0.4 * colours)[..., None, None] + 0.02 * torch.rand(count, 3, 28, 28)
        sites = {"site": [f"site {one}" for one in green]}
        return TensorImages(pixels, torch.tensor(labels), "ab", attributes=sites)

    model, held = cuecheck.Classifier(Pooled(), ["a", "b"], size=28), images(800, 1)
    options = {"remedies": "blind", "probes": "groups", "settings": {"train.steps": 1}}
    found = cuecheck.mitigate(model, images(40, 0), val=held, test=images(800, 2), **options)
    assert found.rows["blind"].balanced_accuracy_change.high < -0.02
    assert (found.advice, found.recommended) == ("ship", "blind"), found.advice_reason


def test_a_cue_that_is_only_offered_is_no_bar(fixed):
    rows = entries(fixed[1])
    offered = rows["original"].audits[0].shortcuts[0].model_copy(update={"verdict": "offered"})
    rows["blind"].audits[0].shortcuts = [offered]
    assert compare_entries(rows, "erm").advice == "ship"


def test_without_a_fix_a_reliant_original_is_not_recommended(fixed):
    rows = entries(fixed[1], ("erm", "original"))
    validation = rows["original"].validation[0]
    for _ in ("as it is", "with too few validation images to find the frame"):
        found = compare_entries(rows, "erm")
        assert (found.advice, found.recommended) == ("label", None)
        assert "“original” takes a shortcut" in found.advice_reason
        assert "Give more with --val" in found.next_step
        validation.shortcuts, validation.mitigation.retests = [], []


def test_on_few_images_only_a_sure_loss_is_harm(fixed):
    def recommended(wrong):
        rows = entries(fixed[1])
        theirs, ours = (rows[n].validation[0].arrays["retests/0.npz"] for n in ("erm", "blind"))
        for name in ("erm", "original"):
            rows[name].validation[0].arrays["retests/0.npz"]["edited"][:] = theirs["label"]
            rows[name].validation[0].arrays["retests/0.npz"]["edited"][:6] = 2
        ours["edited"][:] = ours["label"]
        ours["edited"][-wrong:] = 0
        return compare_entries(rows, "erm")

    assert recommended(11).recommended == "blind"  # 6.7 points, on 75 images
    assert "of balanced accuracy with the cue equalised" in recommended(22).reason


def test_a_fresh_head_is_not_held_to_rows_that_remember_the_validation_images(fixed):
    def recommended(set_aside, afresh):
        rows = entries(fixed[1])
        for name, entry in rows.items():
            entry.validation[0].mitigation.set_aside = set_aside
            table = entry.validation[0].arrays["retests/0.npz"]
            table["edited"][:] = table["label"]
            if name == "blind":
                table["edited"][-22:] = 0
                entry.validation[0].subject.model.training.afresh = afresh
            else:  # so that they still lean on the cue
                table["edited"][:6] = 2
        return compare_entries(rows, "erm")

    assert "only the test images can show" in recommended(True, True).reason
    assert recommended(True, True).recommended == "blind"
    assert recommended(True, False).recommended is recommended(False, True).recommended is None


def test_cues_that_a_remedy_found_are_retested_on_the_validation_images(monkeypatch):
    """Twenty-one validation images are too few for their own audit to find the frame."""

    def apply(self, model, context, run):
        return Blind().apply(model, context, run)

    def trained(trainer, name, index, plain=Trainer.trained):
        if name == "auto":
            searched = examine(trainer.start.model, part(0, 35), Request(["border"]), trainer.run)
            trainer.found = list(searched.shortcuts)
        return plain(trainer, name, index)

    monkeypatch.setattr(plugins.plugins("remedy")["auto"].build, "apply", apply)
    monkeypatch.setattr(Trainer, "trained", trained)
    monkeypatch.setattr(Trainer, "save", lambda *_: None)  # tracing the network takes seconds
    found = mitigate(1.0, "auto", "out", val=(28, 35), test=(35, 41))
    validation = cuecheck.load_audit("out/audits/original/validation")
    (retest,) = validation.mitigation.retests
    assert (validation.shortcuts, retest.with_training_images) == ([], False)
    assert validation.arrays[retest.table]["id"].tolist() == part(28, 35).table["id"].tolist()
    assert (found.advice, found.recommended) == ("ship", "auto")


def test_a_sound_original_is_shipped_and_a_remedy_may_treat_nothing(monkeypatch):
    few = {"val": (2, 5), "test": (35, 41)}
    assert mitigate(0.0, "idle", "out", **few).recommended == "original"
    assert Path("out/models/blind").exists()

    def nothing(self, model, context, run):
        raise NothingToTreatError("No shortcut was found.")

    monkeypatch.setattr(Blind, "apply", nothing)
    found = mitigate(0.0, "idle", "out", **few)
    assert (found.advice, found.recommended) == ("ship", "original")
    assert found.untreated == {"blind": "No shortcut was found."}
    assert ("blind" in found.rows, [*Path("out").rglob("blind")]) == (False, [])
    done = helpers.command("report", "out", "--fail-on", "amplified")
    assert (done.exit_code, found.incomplete()) == (0, False)
    for text in (done.stdout, Path("out/report.html").read_text("utf-8")):
        assert "“blind” treated nothing, so no model is saved under its name. No shortcut" in text


@dataclass(frozen=True)
class Tint:
    cue: ClassVar[str] = "tint"
    channel: int

    def __call__(self, batch, seeds):
        return batch.with_images(batch.images + 0.2 * torch.eye(3)[self.channel, :, None, None])


def from_two_sources(seed):
    """Noise around a bright middle. The second class has more red, and more blue."""
    draw, labels = torch.Generator().manual_seed(seed), torch.arange(200) % 2
    pixels = 0.2 * torch.rand(200, 3, 32, 32, generator=draw)
    pixels[..., 8:24, 8:24] += 0.5
    pixels[labels == 1, ::2] += 0.2
    return TensorImages(pixels, labels, ("healthy", "ill"))


def test_classes_from_different_sources_need_other_images_unless_one_edit_explains_them():
    head = nn.Linear(3, 2)
    head.weight.data, head.bias.data = (
        torch.tensor([[0.0, 40, 0], [40, 0, 0]]),
        torch.tensor([4.0, 0]),
    )
    layers = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    model, data = cuecheck.Classifier(layers, ("healthy", "ill"), size=32), from_two_sources(0)
    options = {"probes": "border", "settings": {"train.steps": 1}, "out": "out", "quiet": True}
    train = from_two_sources(1).select(range(40))
    found = cuecheck.mitigate(model, train, test=data, remedies="erm", no_images=True, **options)
    assert found.retests["border"].examples
    assert "<img" not in Path("out/report.html").read_text("utf-8")
    assert not [*Path("out").rglob("*examples.npz")]
    assert (found.advice, found.recommended) == ("collect", None)
    assert "“healthy” from the source of “ill”, and of “ill” from" in found.next_step
    assert cuecheck.compare("out/audits/erm", "out/audits/original").advice == "collect"

    run, request = Run(quiet=True), Request(["border"])
    examined = examine(model, data, request, run)

    def wanted(*channels):
        edit = Together(tuple(map(Tint, channels)), (1.0,) * len(channels))
        cause = Cause("relies", equaliser=Equaliser(edit, data.select(range(0, 200, 2))))
        return to_collect(examined, [Found("tint", cause, examined.bound.data)], request, run)

    assert (wanted(0) is None, wanted(0, 2) is None) == (False, True)


def test_shuffled_tiles_keep_every_pixel_and_no_shape():
    batch = part(0, 1).load(range(3), photos.model().spec)
    shuffled = ShuffledTiles()(batch, torch.arange(3)).images
    assert torch.equal(*(x.flatten(2).sort().values for x in (batch.images, shuffled)))
    assert (shuffled != batch.images).float().mean() > 0.9

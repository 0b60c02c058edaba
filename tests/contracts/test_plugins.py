"""What must hold for every registered probe, and for every intervention."""

import dataclasses
import json
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import BaseModel

import cuecheck
from cuecheck import plugins
from cuecheck.core.table import Table
from cuecheck.cues.border.probe import BorderOnly, SwapBorder
from cuecheck.cues.capture.fitting import DISTORTIONS, Recapture
from cuecheck.cues.colour import probe as colour
from cuecheck.cues.frequency.outcomes import KeepFrequencies
from cuecheck.cues.groups import slice_search
from cuecheck.cues.marks import backdoor, overlay, repeating
from cuecheck.cues.robustness import attacks
from cuecheck.cues.scene import probes as swap
from cuecheck.cues.simplicity.randomise import TakeRegion
from cuecheck.cues.texture import edits as texture
from cuecheck.cues.watermark import probe as watermark
from cuecheck.engine.loading import check_images
from cuecheck.probing import donors
from cuecheck.probing.masks import with_masks
from cuecheck.results.finding import Finding, Ruling, judge
from cuecheck.stats.rules import overall
from cuecheck.synthetic.planted import AddGratings, Tint
from cuecheck.workflows import catalogue

import helpers
import scenes
import simulated
import tiny

PROBES = plugins.plugins("probe")


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_describes_itself(name):
    assert PROBES[name].build.__dataclass_params__.frozen
    entry = catalogue.catalogue()["probes"][name]
    assert entry["description"]
    assert len(entry["settings"]) == len(dataclasses.fields(PROBES[name].build))
    assert all(setting["description"] for setting in entry["settings"])


def nested_models(annotation):
    """The pydantic models within a type, but for the core's own, such as `Estimate`."""
    inner = typing.get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not annotation.__module__.startswith("cuecheck.cues."):
            return
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    for part in inner:
        yield from nested_models(part)


def check_details(view, folder, name):
    """The saved details are fields of the view's model, at any depth, and each is described."""
    saved = json.loads(Path(folder, "audit.json").read_text("utf-8"))["results"][name]["details"]
    typed = view.details.model_validate(saved)
    assert typed.model_dump(mode="json", by_alias=True, exclude_unset=True) == saved
    for model in (view.details, *nested_models(view.details)):
        assert not [key for key, field in model.model_fields.items() if not field.description]


def test_every_scan_saves_the_details_that_its_view_describes(scene_folder):
    found = cuecheck.scan(scene_folder / "test.csv", out="out", quiet=True)
    assert sorted(found.ranking) == list(plugins.plugins("scan"))
    for name in found.ranking:
        check_details(plugins.scan_view_of(name), "out", name)


def rulings_by_trials(opened, result):
    settings, verdicts = opened.plan.probes["slices"].settings, {0: [], 1: []}
    for rows in Table(opened.arrays[result.exhibits["trials"]]).split("trial").values():
        trial = slice_search.measure_slice(rows, result.details["level"])
        verdict = trial.verdict(settings["tolerance"], settings["pull_tolerance"])
        verdicts[rows["target"][0]].append(verdict)
    rulings = {label: Ruling(overall(own), 120) for label, own in verdicts.items()}
    assert [r.verdict for r in rulings.values()] == [j.verdict for j in result.classes.values()]
    assert result.verdict == "relies"
    return rulings


@pytest.mark.usefixtures("colour_helper")
@pytest.mark.parametrize("name", PROBES)
def test_a_probe_repeats_itself_and_saves_all_that_a_reader_needs(name, scene_folder, monkeypatch):
    state = torch.get_rng_state()
    made = tiny.audit(name, scene_folder, out="out")
    monkeypatch.setenv("CUECHECK_CACHE", "another")

    def again(device):
        """In other batches, and on a second device wherever one can be simulated."""
        found = tiny.probe(name, scene_folder, batch_size=7, device=device)
        assert simulated.operations or device == "cpu"
        return found

    second = simulated.run(again) if simulated.POSSIBLE else again("cpu")
    assert second == pytest.approx(tiny.findings(made), abs=1e-4)
    assert torch.equal(torch.get_rng_state(), state)

    opened = cuecheck.load_audit("out")
    assert opened == made
    check_details(plugins.view_of(name), "out", name)
    check_judged_again(opened, name)


def check_judged_again(opened, name):
    """The saved files hold pictures, and a table that gives the saved estimates and verdict."""
    result = opened.results[name]
    assert "examples" in result.exhibits
    table = Table(opened.arrays[result.table])
    finding = Finding(
        "", table, result.measures, result.rule, result.class_column, per_class=result.per_class
    )
    if name == "slices":
        finding = dataclasses.replace(finding, rulings=rulings_by_trials(opened, result))
    names = opened.arrays[opened.table]["class_names"].tolist()
    if name in ("border", "capture", "concepts"):  # a class that the data clears has no rows
        spared = [n for n, j in result.classes.items() if j.estimates["excess"].value is None]
        rulings = {names.index(n): Ruling("clear", 30) for n in spared}
        finding = dataclasses.replace(finding, rulings=rulings)
    again = judge(finding, names)
    assert (again.estimates, again.verdict) == (result.estimates, result.verdict)
    assert [j.estimates for j in again.classes.values()] == [
        j.estimates for j in result.classes.values()
    ]


@pytest.fixture(scope="module")
def masked(scene_folder):
    run, spec = helpers.quiet_run(), scenes.reader("object").spec
    data = cuecheck.load_images(scene_folder / "test.csv").select(np.arange(0, 240, 16))
    data, _ = check_images(data, False, run.cache, run.progress)
    for name in ("object", "tag"):
        data = with_masks(data, name, spec, run).data
    return data


def transplants():
    rgba, corners = np.full((4, 5, 7), 0.9, np.float32), np.array([[0, 0], [9, 20]])
    look = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
    mark = repeating.Mark(rgba, look, rgba[0], corners, False, 0.1)
    donors = np.linspace(0, 1, 2 * 3 * 32 * 32, dtype=np.float32).reshape(2, 3, 32, 32)
    pastes = repeating.Transplant(mark), repeating.Transplant(mark, donors)
    return *pastes, repeating.Erase(mark)


def edits(data, model, run):
    lending = donors.pair(data, None, model.spec, run).random
    ink = watermark.watermark_ink((32, 32))[0]
    return [
        AddGratings(((3, 4), (-7, 2)), 0.1),
        KeepFrequencies(np.eye(32, dtype=bool)),
        watermark.Watermark(ink),
        watermark.Watermark(ink, shuffled=True),
        overlay.Stamp(np.ones((4, 5, 7), np.float32)),
        overlay.NeutralPatch(np.full((4, 5, 7), 0.5, np.float32)),
        *(
            backdoor.Trigger(kind, opacity, decoy)
            for kind, opacity in backdoor.OPACITIES.items()
            for decoy in (False, True)
        ),
        *transplants(),
        Tint((0.1, 0, -0.1)),
        colour.Cast((0.1, 0, -0.1), 1.5),
        BorderOnly(),
        SwapBorder(lending),
        *(
            Recapture(name, DISTORTIONS[name].levels[2], 1.5)
            for name in ("noisy", "compressed", "flat")
        ),
        colour.TurnHue(),
        colour.Greyscale(),
        texture.ShufflePatches(3),
        texture.ShufflePixels(),
        texture.Edges(1.0),
        texture.Silhouette(),
        swap.SwapBackground(lending),
        swap.BackgroundOnly(),
        swap.SwapRegion("tag", lending),
        swap.RegionOnly("tag"),
        TakeRegion("tag", lending),
        TakeRegion("tag", lending, reversed=True),
        attacks.RandomSigns(0.1),
        attacks.Fgsm(model, run, 0.1),
        attacks.Pgd(model, run, 0.1, 3),
        attacks.RandomSquares(model, run, 0.1, 5),
    ]


def test_batching_and_order_change_no_edit_and_no_edit_touches_its_input(masked):
    model, run = scenes.reader("object"), helpers.quiet_run()
    whole = masked.load(range(15), model.spec)
    before = whole.images.clone()
    for edit in edits(masked, model, run):
        together = run.edited(whole, edit).images
        pieces = [run.edited(masked.load(rows, model.spec), edit) for rows in ([14, 3], [0])]
        apart = torch.cat([piece.images for piece in pieces])
        torch.testing.assert_close(apart, together[[14, 3, 0]], msg=repr(type(edit)))
        assert together.shape == before.shape
        assert not torch.allclose(together, before), type(edit)
        assert torch.equal(whole.images, before), type(edit)


def test_no_two_edits_share_a_cache_key(masked):
    model, run = scenes.reader("object"), helpers.quiet_run()
    keys = [repr(run.identities({"edit": edit})) for edit in edits(masked, model, run)]
    assert len(set(keys)) == len(keys)

"""Comparisons of models that each read one known part of a scene."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cuecheck
from cuecheck.cli.gate import finish_comparison
from cuecheck.report.comparison.building import Entry
from cuecheck.report.comparison.matrix import COLLAPSED
from cuecheck.report.comparison.output import print_comparison
from cuecheck.results.record import ProbeResult, Stage, TrainingRecord
from cuecheck.workflows.compare import compare, compare_entries, load_comparison, save_comparison

import helpers
import scenes

FIXTURE = helpers.TESTS / "fixtures" / "comparison-v1"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, scene_folder):
    """An audit of each model, with one of the biased training images as its validation."""
    folder = tmp_path_factory.mktemp("audits")
    models = {part: scenes.reader(part) for part in ("background", "tag", "object")}
    models["constant"] = cuecheck.Classifier(scenes.Linear(0.0, 1.0), scenes.CLASSES, size=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUECHECK_CACHE", str(folder / "cache"))
        for name, model in models.items():
            for split, out in (("test", folder / name), ("train", folder / name / "validation")):
                if (name, split) == ("constant", "train"):
                    continue
                probes = ["groups", "background", *(["region"] if split == "test" else [])]
                data = scene_folder / f"{split}.csv"
                cuecheck.audit(model, data, probes=probes, out=out, no_images=True, quiet=True)
    return folder


@pytest.fixture
def audits(saved):
    return {part: cuecheck.load_audit(saved / part) for part in ("background", "tag", "object")}


def verdicts(row):
    return {key: cell.verdict for key, cell in row.measures.items()}


def test_a_fix_that_moves_the_reliance_is_caught(saved):
    found = compare(saved / "background", saved / "tag", saved / "object")
    assert verdicts(found.rows["tag"]) == {
        "groups.gap:ground": "reduced",
        "groups.gap:tag": "amplified",
        "background.gap": "reduced",
        "region.gap:tag": "amplified",
    }
    assert found.amplified() == ["tag"]
    fixed = found.rows["object"]
    cell = fixed.measures["groups.gap:ground"]
    assert (cell.baseline, cell.value, cell.ratio) == pytest.approx((0.9, 0, 0))
    assert cell.change.low < cell.change.value == pytest.approx(-0.9)
    assert (fixed.accuracy.value, fixed.worst_group_accuracy.value) == (1, 1)
    assert found.rows["tag"].measures["region.gap:tag"].ratio is None  # the baseline has no gap
    assert found.rows["tag"].measures["groups.gap:tag"].ratio is None  # the signs differ
    assert found.error_consistency["background"] == {"background": None, "tag": 0, "object": 0}
    assert (found.recommended, found.validation_images) == ("object", 200)
    assert "a retrained control might differ" in " ".join(found.notes)
    assert len(repr(found)) < 200


def test_a_change_below_zero_is_neither_a_fix_nor_a_fault(saved):
    # Reading the background makes the tag's gap −0.1, where reading the object makes it 0.
    for baseline, other in (("object", "background"), ("background", "object")):
        cell = compare(saved / baseline, saved / other).rows[other].measures["groups.gap:tag"]
        assert abs(cell.change.value) == pytest.approx(0.1)
        assert cell.verdict == "inconclusive"


def test_a_useless_model_fixes_nothing(saved):
    found = compare(saved / "background", saved / "constant")
    cell = found.rows["constant"].measures["background.gap"]
    assert (cell.value, cell.verdict, cell.note) == (0, "inconclusive", COLLAPSED)
    assert found.rows["constant"].having("reduced") == []


def test_the_recommendation_never_looks_at_the_test_images(saved, audits):
    validation = {part: cuecheck.load_audit(saved / part / "validation") for part in audits}
    entries = {
        "erm": Entry([audits["background"]], [validation["background"]]),
        "good on test": Entry([audits["object"]], [validation["tag"]]),
        "good on validation": Entry([audits["tag"]], [validation["object"]]),
    }
    found = compare_entries(entries, "erm")
    assert found.recommended == "good on validation"
    assert "on the test images it amplifies" in found.warnings[0]
    del entries["good on validation"]
    found = compare_entries(entries, "erm")
    assert (found.recommended, "good on test amplifies" in found.reason) == (None, True)
    found = compare(audits["background"], audits["object"])
    assert (found.recommended, "validation images" in found.reason) == (None, True)


def test_a_row_that_loses_accuracy_is_not_recommended(saved, audits):
    def validated(part):
        audit = cuecheck.load_audit(saved / part / "validation")
        del audit.results["groups"]
        return Entry([audits[part]], [audit])

    entries = {"erm": validated("background"), "fix": validated("object")}
    assert compare_entries(entries, "erm").recommended == "fix"
    audit = entries["fix"].validation[0]
    audit.arrays[audit.table]["prediction"][::5] ^= 1
    found = compare_entries(entries, "erm")
    assert (found.recommended, "loses 10.0 points of balanced" in found.reason) == (None, True)


def test_class_judged_probes_are_read_at_the_worst_class(scene_folder):
    def audit(part):
        settings = {"overlay": {"image": scene_folder / "stamp.png", "scale": 0.5}}
        probes = ["overlay", "colour", "watermark", "groups"]
        model, data = scenes.reader(part), scene_folder / "train.csv"
        return cuecheck.audit(model, data, probes=probes, settings=settings, quiet=True)

    before, after = audit("object"), audit("tag")
    found = compare_entries({"a": Entry([before]), "b": Entry([after])}, "a")
    assert list(found.columns)[2:] == [
        "watermark.gap",
        "watermark.excess",
        "colour.gap",
        "colour.excess",
        "overlay.excess",
    ]
    for probe, measure in (("overlay", "excess"), ("colour", "excess"), ("groups", "spread:tag")):
        cell, classes = found.rows["b"].measures[f"{probe}.{measure}"], after.results[probe].classes
        worst = max(judgement.estimates[measure].value for judgement in classes.values())
        assert cell.value == pytest.approx(worst)
        assert classes[cell.classes[0]].estimates[measure].value == worst


def test_an_old_audit_against_itself_changes_nothing():
    folder = helpers.TESTS / "fixtures" / "audit-v1"
    found = compare(folder, folder)
    cell = found.rows["audit-v1 (2)"].measures["frequency.reliance"]
    assert (cell.classes, cell.ratio, cell.value > 0.5) == (["striped"], 1, True)
    assert (found.amplified(), found.error_consistency["audit-v1"]["audit-v1 (2)"]) == ([], 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: setattr(a.subject.data, "fingerprint", "0"), "images or labels differ"),
        (lambda a: setattr(a.subject.classes[0], "output", 7), "class mappings differ"),
        (lambda a: setattr(a.plan, "seed", 3), "--seed is 0 in one and 3"),
        (lambda a: a.plan.probes["background"].settings.update(masks="proxy"), "masks is given"),
        (lambda a: a.plan.probes["groups"].files.pop("train"), "input 'train' differs"),
    ],
)
def test_audits_that_do_not_match_are_refused(audits, spoil, message):
    spoil(audits["tag"])
    with pytest.raises(cuecheck.InputError, match=message):
        compare(audits["background"], audits["tag"])


def test_what_follows_from_the_model_does_not_block():
    one, other = (cuecheck.load_audit(helpers.TESTS / "fixtures" / "audit-v1") for _ in range(2))
    one.plan.probes["frequency"].settings.update(search="gradient")
    other.plan.probes["frequency"].settings.update(search="surrogate", patch=7)
    assert list(compare(one, other).columns) == ["frequency.reliance"]
    other.plan.probes["frequency"].settings.update(search="hfss")
    with pytest.raises(cuecheck.InputError, match="gradient in one and hfss"):
        compare(one, other)


def test_missing_failed_and_allowed_probes(audits, capsys):
    del audits["tag"].results["background"]
    audits["object"].results["groups"] = ProbeResult(status="failed", reason="Out of memory")
    for audit in audits.values():
        audit.plan.allowed = ["tag"]
    entries = {name: Entry([audit]) for name, audit in audits.items()}
    found = compare_entries(entries | {"lff": Entry(failure="The loss diverged.")}, "background")
    assert "background probe is left out" in found.notes[0]
    assert verdicts(found.rows["tag"]) == {
        "groups.gap:ground": "reduced",
        "groups.gap:tag": "measured",
        "region.gap:tag": "measured",
    }
    assert found.rows["object"].measures["groups.gap:ground"].value is None
    assert (found.failed_rows(), found.amplified()) == (["lff"], [])
    save_comparison(found, Path("out"))
    assert load_comparison("out") == found
    with pytest.raises(RuntimeError) as stopped:
        finish_comparison(found, Path("out"), as_json=False, gated=True)
    assert stopped.value.exit_code == 3
    for text in (capsys.readouterr().out, Path("out/report.html").read_text("utf-8")):
        assert "The loss diverged." in text
        assert "Out of memory" in text


def test_the_command_and_its_gate(saved):
    words = ["compare", saved / "background", saved / "tag", "--out", "out"]
    done = helpers.command(*words, "--json")
    assert (done.exit_code, done.stdout) == (0, Path("out/comparison.json").read_text())
    assert json.loads(done.stdout)["rows"]["tag"]["link"].endswith("tag/report.html")
    done = helpers.command(*words, "--fail-on", "amplified")
    assert (done.exit_code, "tripped by: tag" in done.stderr) == (1, True)
    assert helpers.command("report", "out", "--fail-on", "amplified").exit_code == 1

    words[2] = saved / "object"
    for more, message in (
        ([], "already holds another comparison"),
        (["--fail-on", "relies"], "Use 'amplified'"),
        (["nowhere"], "does not exist"),
        (["out"], "holds a comparison"),
        (["--out", saved / "tag", "--overwrite"], "holds an audit"),
    ):
        done = helpers.command(*words, *more)
        assert (done.exit_code, message in done.stderr) == (2, True)
    assert helpers.command(*words, "--overwrite", "--fail-on", "amplified").exit_code == 0


def test_seeds_in_sub_folders_add_training_variance(saved):
    shutil.copytree(saved / "object", "erm")
    shutil.copytree(saved / "tag", "erratic")
    for seed in ("seed-1", "seed-2"):
        shutil.copytree(saved / "object", f"erm/{seed}")
        shutil.copytree(saved / ("tag" if seed == "seed-1" else "object"), f"erratic/{seed}")
    found = compare("erm", "erratic")
    cell = found.rows["erratic"].measures["groups.gap:tag"]
    assert (cell.seeds, cell.verdict) == (pytest.approx([0.9, 0.9, 0]), "inconclusive")
    assert (found.error_consistency["erm"]["erm"], found.notes) == (1, [])


def test_the_report_shows_training_and_users_text_stays_text(audits, capsys):
    name = "<script>[bold]R&D\x1b[2J"
    audits["object"].subject.model.training = TrainingRecord(
        remedy=name,
        schedule={"select": "worst-group"},
        stages=[Stage(name="<i>first", steps=1234, layers="all", seconds=1, extra=True)],
        group_labels=["ground"],
        probe_edits=["background"],
    )
    found = compare(audits["background"], audits["object"])
    taught = [key for key, cell in found.rows[name].measures.items() if cell.trained_on_edit]
    assert taught == ["background.gap"]
    found.rows[name].link = "javascript:alert(1)"
    save_comparison(found, Path("out"))
    page = Path("out/report.html").read_text("utf-8")
    assert "<script" not in page + found._repr_html_()
    assert all(text in page for text in ("group labels", "worst-group", "&lt;i&gt;first (1,234"))
    assert set(re.findall(r'(?:src|href)="(..)', page)) == {"da", "./"}
    print_comparison(found, Path("report.html"))
    assert "[bold]R&D\\x1b[2J" in capsys.readouterr().out


def test_comparing_needs_no_torch(saved):
    script = (
        "import sys; from cuecheck.cli import app\n"
        "app(['compare', *sys.argv[1:], '--out', 'out'], standalone_mode=False)\n"
        "app(['report', 'out'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    words = [sys.executable, "-c", script, saved / "background", saved / "tag"]
    subprocess.run(words, check=True, capture_output=True)


def test_version_1_opens_whole():
    folder = Path(shutil.copytree(FIXTURE, "saved"))
    record = folder / "comparison.json"
    text = record.read_text()
    assert load_comparison(folder).model_dump(mode="json", exclude_unset=True) == json.loads(text)
    assert helpers.command("report", folder).exit_code == 0
    assert "“moved” does worse than" in (folder / "report.html").read_text("utf-8")
    for old, new, message in (
        ('"schema_version": 1', '"schema_version": 99', "Upgrade"),
        ('"baseline": "erm"', '"baseline": "gone"', "is damaged"),
    ):
        record.write_text(text.replace(old, new))
        done = helpers.command("report", folder)
        assert (done.exit_code, message in done.stderr) == (2, True)


@pytest.mark.parametrize(("sign", "towards"), [(1, "shape"), (-1, "texture")])
def test_a_column_that_is_no_gap_is_worded_by_its_view(sign, towards):
    found = load_comparison(FIXTURE)
    assert "is not a gap" not in found._repr_html_()
    key = next(iter(found.columns))
    column = found.columns[key]
    column.probe, column.measure, column.title = "cue-conflict", "shape_bias", "shape bias"
    change = found.rows["moved"].measures[key].change
    ends = {"value": 0.3 * sign, "low": 0.3 * sign - 0.1, "high": 0.3 * sign + 0.1}
    found.rows["moved"].measures[key].change = change.model_copy(update=ends)
    assert re.search(f"“moved”[^.]* more by {towards} than the baseline", repr(found))
    assert "Shape bias is not a gap" in found._repr_html_()

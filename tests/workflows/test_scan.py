import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cuecheck
from cuecheck.core.table import Table
from cuecheck.cues.capture.scans import NoiseScan
from cuecheck.scanning import survey
from cuecheck.scanning.judging import class_rows

import helpers
import scanned

FIXTURES = helpers.TESTS / "fixtures"
LEARNED = ["borders", "colour-statistics", "file-properties", "noise", "spectrum"]
STRIPES = 12 * np.cos(2 * np.pi * np.add.outer(5 * np.arange(32), 9 * np.arange(32)) / 32)


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    return scanned.leaky(tmp_path_factory.mktemp("leaky"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    images = scanned.photos(1500)
    return images, [scanned.write(folder / f"{row}.bmp", one) for row, one in enumerate(images)]


def scan(data, **options):
    return cuecheck.scan(data, quiet=True, **options)


def flagged(result):
    return [name for name, found in result.classes.items() if found.verdict == "relies"]


def levels(values):
    return values.clip(0, 255).astype(np.uint8)


PLANTS = {
    "file-properties": (lambda x: Image.fromarray(x).resize((40, 40)), "size 40×40"),
    "borders": (lambda x: np.pad(x[1:], ((1, 0), (0, 0), (0, 0))), "top edge"),
    "colour-statistics": (lambda x: levels(x * [1.15, 1, 0.85]), "saturation"),
    "noise": (lambda x: levels(x + np.random.default_rng(x[0, 0]).normal(0, 6, x.shape)), "grain"),
    "spectrum": (lambda x: levels(x + STRIPES[..., None]), "rising diagonal stripes from 8 cycles"),
}


@pytest.mark.parametrize("name", PLANTS)
def test_one_odd_class_in_ten_is_named_and_shuffled_labels_flag_nothing(name, plain):
    (images, paths), (edit, trait) = plain, PLANTS[name]
    labels = np.arange(300) % 10
    paths = [
        scanned.write(f"{row}.bmp", edit(images[row])) if label == 3 else paths[row]
        for row, label in enumerate(labels)
    ]
    found = scan(scanned.manifest("odd.csv", path=paths, label=labels))
    assert flagged(found.results[name]) == ["3"]
    assert trait in found.results[name].details["traits"]["3"]
    assert found.results[found.ranking[0]].verdict == "relies"
    shuffled = np.random.default_rng(0).permutation(labels)
    assert not scan(scanned.manifest("even.csv", path=paths, label=shuffled)).probes_with(
        ["relies"]
    )
    if name == "spectrum":
        maps = found.arrays["spectrum/adcs.npz"]["whole"]
        assert maps[3, 16 + 5, 16 + 9] == maps[3, 16 - 5, 16 - 9] == 9


def test_classes_that_share_an_oddity_are_found_among_a_hundred(plain):
    images, paths = plain
    labels = np.arange(1500) % 100
    paths = [
        scanned.write(f"{row}.jpg", images[row]) if label in (7, 8) else paths[row]
        for row, label in enumerate(labels)
    ]
    data = scanned.manifest("many.csv", path=paths, label=labels)
    result = scan(data, scans=["file-properties"]).results["file-properties"]
    assert (result.details["whole_set"], flagged(result)) == ("clear", ["7", "8"])


def test_copies_do_not_leak_between_folds(plain):
    """Each picture is there eight times under a label that means nothing."""
    paths = [shutil.copy(plain[1][row // 8], f"{row}.bmp") for row in range(8 * 24)]
    found = scan(scanned.manifest("copied.csv", path=paths, label=np.arange(192) // 8 % 2))
    assert found.subject.data.units == 24
    assert not found.probes_with(["relies"])
    assert max(found.results[name].estimates["balanced_accuracy"].value for name in LEARNED) < 0.8


def test_a_small_class_is_inconclusive_and_says_what_it_needs(plain):
    data = scanned.manifest("few.csv", path=plain[1][:203], label=["a", "b"] * 100 + ["rare"] * 3)
    found = scan(data, scans=["file-properties"])
    classes = found.results["file-properties"].classes
    assert [one.verdict for one in classes.values()] == ["clear", "clear", "inconclusive"]
    assert classes["rare"].images_needed == 7
    assert "“rare” needs 7 more images" in found._repr_html_()


@pytest.mark.parametrize("labels", [["a"], ["a", "a"], ["a", "b"]])
def test_too_little_data_flags_nothing(labels, plain):
    found = scan(scanned.manifest("tiny.csv", path=plain[1][: len(labels)], label=labels), out="o")
    assert found.probes_with(["inconclusive"]) == LEARNED


def test_the_command_finds_leaks_and_attributes(leaky, monkeypatch):
    decoded, view_of = [], survey.view_of
    monkeypatch.setattr(survey, "view_of", lambda file: decoded.append(file) or view_of(file))
    done = helpers.command("scan", leaky, "--fail-on", "relies")
    assert (done.exit_code, len(decoded)) == (1, 92)
    page = Path("cuecheck-scan/report.html").read_text("utf-8")
    for text in (done.stdout, page):
        assert "A model may or may not use it" in text
        assert "JPEG quality 70 in 100% of its images and 0% of others" in text
        assert f"{leaky.name} --split test --probe groups" in text
    stored = json.loads(Path("cuecheck-scan/audit.json").read_text())
    assert "accuracy" not in stored
    assert stored["results"]["duplicates"]["details"]["images"] == {
        "copies": 4,
        "copies_across_splits": 4,
        "copies_across_labels": 2,
        "units_across_splits": 2,
        "units_across_labels": 2,
    }
    with Path("cuecheck-scan/duplicates/shared.csv").open() as file:
        listed = {row["path"] for row in csv.DictReader(file)}
    assert listed == {f"{row}.jpg" for row in (0, 90, 2, 91, 5, 62, 6, 7)}
    alone = stored["results"]["attributes"]["estimates"]
    assert alone["balanced_accuracy:site"]["value"] > 0.6 > alone["balanced_accuracy:shift"]["high"]


def test_the_suggested_audit_of_leaks_runs(leaky):
    words = scan(leaky, scans=["duplicates"], out="out").results["duplicates"].details["audit"]
    held_out = cuecheck.load_images(words[3])
    assert (len(held_out), held_out.table["attribute:in_another_split"].sum()) == (32, 3)
    done = helpers.command("audit", helpers.MODEL, *words[3:], "--size", 32)
    assert done.exit_code == 0, done.stderr


def test_folders_of_splits_are_scanned_together_or_alone(plain):
    for split, rows in (("train", range(6)), ("val", range(5, 9))):
        for row in rows:
            scanned.write(f"data/{split}/{row % 2}/{row}.png", plain[0][row])
    whole = scan("data")
    assert whole.subject.splits == {"train": 6, "val": 4}
    assert whole.results["duplicates"].details["held_out"]["shared"] == 1
    assert scan("data", split="validation").results["duplicates"].verdict == "clear"
    assert scan(cuecheck.load_images("data/train")).images.used == 6


def test_options_from_a_file_allow_cues_and_withhold_images(leaky):
    Path("plan.toml").write_text(
        'allow = ["site", "colour", "file-properties"]\nno-images = true\nseed = 4\n'
        "[duplicates]\ntolerance = 0.5\n"
    )
    done = helpers.command("scan", leaky, "--config", "plan.toml", "--json", "--out", "out")
    verdicts = {name: one["verdict"] for name, one in json.loads(done.stdout)["results"].items()}
    assert verdicts["file-properties"] == verdicts["colour-statistics"] == "measured"
    assert (verdicts["duplicates"], verdicts["attributes"] != "relies") == ("clear", True)
    assert not [*Path("out").rglob("examples.npz"), *Path("out").rglob("*.csv")]
    assert ".jpg" not in Path("out/report.html").read_text("utf-8")


def test_saved_tables_give_the_saved_estimates_and_order_changes_nothing(leaky):
    found = scan(leaky, scans=["noise"], out="out")
    again = cuecheck.load_audit("out")
    result = again.results["noise"]
    table = Table(again.arrays[result.table])
    assert result.measures["excess"].estimate(table) == result.estimates["excess"]
    rows = dict(class_rows(table))[1]
    judged = result.per_class.measures["balanced_accuracy"].estimate(rows, result.per_class.level)
    assert (again, judged) == (found, result.classes["b"].judged["balanced_accuracy"])
    head, *lines = leaky.read_text().splitlines()
    leaky.with_name("turned.csv").write_text("\n".join([head, *lines[::-1]]))
    turned = scan(leaky.with_name("turned.csv"), scans=["noise"])
    assert turned.results["noise"].classes == result.classes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scan", "nois"], "Did you mean 'noise'?"),
        (["--set", "noise.tolerance=2"], "noise.tolerance cannot be '2'"),
        (["--allow", "sight"], "names no scan or attribute"),
        (["--split", "dev2"], "has no rows in the split"),
        (["--column", "label=breed"], "breed"),
        (["--fail-on", "amplified"], "no verdict"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(words, message, leaky):
    done = helpers.command("scan", leaky, *words)
    assert (done.exit_code, message in done.stderr) == (2, True)
    assert not Path("cuecheck-scan").exists()


def test_an_unreadable_image_stops_it_unless_skipped(plain):
    Path("cut.bmp").write_bytes(Path(plain[1][0]).read_bytes()[:200])
    data = scanned.manifest("m.csv", path=[*plain[1][:2], "cut.bmp"], label=["a", "b", "c"])
    with pytest.raises(cuecheck.InputError, match=r"cut\.bmp cannot be read.*skip_unreadable=True"):
        scan(data)
    found = scan(data, skip_unreadable=True, out="out")
    assert (found.images.used, found.images.skipped[0].path) == (2, "cut.bmp")
    assert not found.failed_probes()


def test_one_crash_spares_the_other_scans(leaky, monkeypatch):
    monkeypatch.setattr(NoiseScan, "describe", lambda self, views: 1 / 0)
    done = helpers.command("scan", leaky, "--scan", "noise,file-properties", "--json")
    statuses = [one["status"] for one in json.loads(done.stdout)["results"].values()]
    assert (done.exit_code, statuses) == (3, ["ok", "failed"])


def test_scans_and_audits_never_replace_each_other_unasked(leaky):
    audit = Path(shutil.copytree(FIXTURES / "audit-v1", "audit"))
    with pytest.raises(cuecheck.InputError, match="already holds a model's audit"):
        scan(leaky, out=audit)
    for overwrite in (True, False):
        scan(leaky, scans=["duplicates"], out=audit, overwrite=overwrite)
    assert not (audit / "frequency" / "examples.npz").exists()
    with pytest.raises(cuecheck.InputError, match="scan of other images"):
        scan(leaky, scans=["duplicates"], split="test", out=audit)
    with pytest.raises(cuecheck.InputError, match="already holds a scan"):
        helpers.quick_audit(out=audit)


def test_version_1_opens_whole_and_compare_refuses_it():
    saved = Path(shutil.copytree(FIXTURES / "scan-v1", "saved"))
    found = cuecheck.load_audit(saved)
    stored = json.loads((saved / "audit.json").read_text())
    assert found.model_dump(mode="json", exclude_unset=True) == stored
    assert helpers.command("report", saved, "--fail-on", "relies").exit_code == 1
    assert (saved / "report.html").read_text("utf-8").count("<section id=") == 7
    done = helpers.command("compare", FIXTURES / "audit-v1", saved)
    assert (done.exit_code, "holds a scan" in done.stderr) == (2, True)
    with pytest.raises(cuecheck.InputError, match="no model's results"):
        cuecheck.compare(found, found)


def test_users_text_stays_text(plain):
    labels = ["<script>", "=cmd()\x1b[2J"] * 20
    paths = [*plain[1][:39], shutil.copy(plain[1][0], "copy.bmp")]
    done = helpers.command("scan", scanned.manifest("m.csv", path=paths, label=labels, a=labels))
    assert "\x1b" not in done.stdout
    assert "<script" not in Path("cuecheck-scan/report.html").read_text("utf-8")
    assert "\"'=cmd()" in Path("cuecheck-scan/duplicates/shared.csv").read_text("utf-8")


def test_a_scan_never_imports_torch(leaky):
    code = (
        "import sys; from cuecheck.cli import app; "
        "app(['scan', sys.argv[1]], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, leaky], capture_output=True, check=False)
    assert (done.returncode, b"Report:" in done.stdout) == (0, True)

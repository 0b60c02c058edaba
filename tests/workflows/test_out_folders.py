"""What a folder of results must never lose, and what it must never give away."""

import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import cuecheck
from cuecheck.core.locks import LOCK_FILE
from cuecheck.core.table import Table
from cuecheck.core.text import shareable
from cuecheck.data import loading
from cuecheck.workflows.preflight import plain_moves

import helpers
from helpers import MODEL, command

FIXTURES = helpers.TESTS / "fixtures"
HOLDER = """
import os, pathlib, sys
from cuecheck.core.locks import locked
with locked(pathlib.Path("out")):
    if os.fork():  # the worker lives on when its run is killed
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared") / "Ada Lovelace" / "photos"
    for seed, split in enumerate(("train", "test")):
        helpers.write_images(folder / split, helpers.striped_images(6, seed=seed))
    return folder


def audit(data, *words):
    return command("audit", MODEL, data / "test", "--probe", "texture", "--out", "out", *words)


def mitigate(data, remedy, *words):
    tiny = "builtin:small-cnn", "--model-arg", "width=2", "--size=32", "--set", "train.steps=1"
    chosen = "--remedy", remedy, "--probe", "texture"
    return command("mitigate", *tiny, data, *chosen, "--out", "out", *words)


@pytest.fixture(scope="module")
def first_fixes(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("fixes"))
        patch.setenv("CUECHECK_CACHE", str(folder / "cache"))
        assert mitigate(data, "cutout").exit_code == 0
    return folder / "out"


@pytest.fixture
def fixes(first_fixes):
    return Path(shutil.copytree(first_fixes, "out"))


def pictures(folder):
    """The files that hold a colour image or any example, and the pages that show one."""
    found = [*Path(folder).rglob("*.png"), *Path(folder).rglob("examples.npz")]
    for file in Path(folder).rglob("*.npz"):
        with np.load(file) as arrays:
            found += [file for one in arrays.values() if one.ndim > 2 and one.shape[-1] == 3]
    return found + [p for p in Path(folder).rglob("*.html") if "<img" in p.read_text("utf-8")]


def put(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the holder forks")
def test_a_second_run_is_refused_until_the_first_is_killed(data, first_fixes):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as first:
        first.stdout.readline()
        audits = first_fixes / "audits"
        for done in (
            audit(data, "--overwrite"),
            mitigate(data, "erm"),
            command("scan", data, "--out", "out"),
            command("compare", audits / "erm", audits / "cutout", "--out", "out"),
            command("make", "slabs", "out"),
        ):
            assert (done.exit_code, "Another Cuecheck run" in done.stderr) == (2, True)
        first.kill()
        first.wait()
        assert audit(data).exit_code == 0
    assert not Path("out", LOCK_FILE).exists()


@pytest.mark.parametrize(
    "name",
    ["tables/clean.npz", "tables", "summary.md", "images.csv", "shortcuts/examples.npz"],
)
def test_an_audit_replaces_no_file_of_the_users(data, name):
    mine = put(f"out/{name}")
    done = audit(data)
    assert (done.exit_code, f"{mine} is in the way" in done.stderr) == (2, True)
    assert [file.read_text() for file in Path("out").rglob("*") if file.is_file()] == ["mine"]


def test_nor_does_a_scan_even_if_only_its_results_name_the_file(data):
    mine = put("out/spectrum/adcs.npz")
    assert "in the way" in command("scan", data, "--scan", "spectrum", "--out", "out").stderr
    assert mine.read_text() == "mine"


def test_the_users_summary_beside_an_older_audit_stays(data):
    assert audit(data).exit_code == 0
    record = json.loads((file := Path("out/audit.json")).read_text())
    del record["verdict"]
    file.write_text(json.dumps(record))
    mine = put("out/summary.md"), put("out/images.csv")
    assert [audit(data, *words).exit_code for words in ([], ["--overwrite"])] == [2, 2]
    assert command("report", "out", "--no-images").exit_code == 0
    assert [file.read_text() for file in mine] == ["mine", "mine"]


def test_a_kill_between_the_renames_blocks_no_repeat(data):
    audit(data)
    Path("out/audit.json").rename("out/.audit.json.0123abcd.cuecheck-partial")
    Path("out/report.html").unlink()
    assert audit(data).exit_code == 0


@pytest.mark.parametrize("target", ["out", "beside"])
def test_no_report_that_a_comparison_links_to_keeps_a_picture(fixes, target):
    command("compare", "out/audits/erm", "out/audits/cutout", "--out", "beside")
    before = cuecheck.load_audit("out/audits/erm")
    assert pictures("out")
    assert command("report", target, "--no-images").exit_code == 0
    assert pictures("out") == []
    after = cuecheck.load_audit("out/audits/erm")
    assert after.results["texture"].estimates == before.results["texture"].estimates


def test_one_remedys_audit_loses_its_validation_pictures_too(fixes):
    shutil.copytree("out/audits/cutout", "out/audits/erm/validation", dirs_exist_ok=True)
    assert command("report", "out/audits/erm", "--no-images").exit_code == 0
    assert (pictures("out/audits/erm"), bool(pictures("out/audits/cutout"))) == ([], True)


@pytest.mark.parametrize("name", ["audit-v1-artefacts", "audit-v1-slices", "scan-v1"])
def test_released_results_lose_their_pictures_and_still_open(name):
    shutil.copytree(FIXTURES / name, "out")
    assert command("report", "out", "--no-images").exit_code == 0
    assert [file for file in pictures("out") if file.suffix != ".html"] == []
    assert all(Path("out", file).exists() for file in cuecheck.load_audit("out").files())


def test_adding_a_remedy_without_images_leaves_none_from_before(data, fixes):
    assert mitigate(data, "erm", "--no-images").exit_code == 0
    assert (pictures("out"), Path("out/audits/cutout/audit.json").exists()) == ([], True)


def test_overwriting_leaves_this_runs_results_and_the_users_files(data, fixes):
    mine = [put(f"out/{name}") for name in ("models/erm/notes.txt", "audits/cutout/notes.txt")]
    shutil.copytree("out/models/cutout", "out/models/best")
    assert mitigate(data, "erm", "--overwrite", "--no-images").exit_code == 0
    assert (pictures("out"), [file.read_text() for file in mine]) == ([], ["mine", "mine"])
    assert sorted(path.name for path in Path("out/models").iterdir()) == ["best", "erm"]
    assert list(Path("out/audits/cutout").iterdir()) == mine[1:]
    weights = put("out/models/mixup/model.safetensors")
    assert "in the way" in mitigate(data, "mixup", "--overwrite").stderr
    assert (weights.read_text(), Path("out/comparison.json").exists()) == ("mine", True)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_another_releases_fixes_are_left_whole_unless_overwritten(data, fixes):
    claim = json.loads((file := Path("out/mitigation.json")).read_text())
    file.write_text(json.dumps({**claim, "schema_version": 1}))
    before, done = contents("out"), mitigate(data, "erm")
    assert (done.exit_code, contents("out")) == (2, before)
    assert all(words in done.stderr for words in ("another release", "--overwrite"))
    assert mitigate(data, "erm", "--overwrite").exit_code == 0


def test_an_audit_is_not_replaced_by_one_with_other_effort_or_a_revised_probe(data):
    assert audit(data, "--set", "texture.thorough=false").exit_code == 0
    assert "other probes, settings" in audit(data).stderr
    record = json.loads((file := Path("out/audit.json")).read_text())
    record["plan"]["probes"]["texture"]["revision"] -= 1
    file.write_text(json.dumps(record))
    before, done = contents("out"), audit(data, "--set", "texture.thorough=false")
    assert (done.exit_code, contents("out")) == (2, before)
    assert all(words in done.stderr for words in ("another release", "--overwrite"))


def test_an_audit_lists_its_training_images_once(data, monkeypatch):
    listed, original = [], loading.list_source
    monkeypatch.setattr(loading, "list_source", lambda *a: listed.append(a[0]) or original(*a))
    assert audit(data, "--probe", "border", "--probe", "capture").exit_code == 0
    assert listed == [data / "test", data / "train"]


def test_the_training_images_are_no_test(data):
    done = mitigate(data / "train", "erm", "--test", shutil.copytree(data / "train", "copy"))
    assert (done.exit_code, "is also a test image" in done.stderr) == (2, True)


def test_no_page_holds_an_absolute_path(data, first_fixes):
    audit(data)
    command("scan", data, "--scan", "borders", "--out", "scan")
    pages = [*Path().rglob("*.html"), *Path().rglob("*.md"), *first_fixes.rglob("*.html")]
    assert len(pages) == 6
    for text in (page.read_text("utf-8") for page in pages):
        assert not any(part in text for part in ("Lovelace", str(helpers.TESTS), data.parts[2]))
    assert ".../helpers.py:StripeReader '.../test'" in Path("out/summary.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("{here}/a b/c.csv has no mask.", "a b/c.csv has no mask."),
        ("In {here}.", "In .."),
        ("--set overlay.image=/mnt/ada/x.png --seed 1", "--set overlay.image=.../x.png --seed 1"),
        ("hf:/home/ada/net, '/Users/Ada Lovelace/x'", "hf:.../net, '.../x'"),
        ("/home/ada is empty, as is ../../home/ada/x.", "~ is empty, as is .../x."),
        (r"File C:\Users\Ada Lovelace\a.png.", "File .../a.png."),
        *((same, same) for same in ("8/255 and a / b", "https://a.org/b/c", "/m/01g317", "../a/b")),
    ],
)
def test_paths_become_relative_or_names(text, shown):
    assert shareable(text.format(here=Path.cwd())) == shown


def outcomes(labels, predictions, units=None):
    units = np.arange(len(labels)) if units is None else units
    return Table({"label": labels, "prediction": predictions, "unit": units})


def test_only_a_plainly_wrong_order_stops_an_audit():
    rng, labels = np.random.default_rng(0), np.arange(300) % 10
    order = np.array([1, 0, *range(2, 10)])
    noisy = np.where(rng.random(300) < 0.8, order[labels], rng.integers(10, size=300))
    assert plain_moves(outcomes(labels, noisy), 10) == {0: 1, 1: 0}
    assert plain_moves(outcomes(labels, noisy, labels), 10) == {}  # ten patients prove nothing
    assert plain_moves(outcomes(labels, labels + 10), 20) == {}
    assert plain_moves(outcomes(labels, labels + 10), 20, numbered=True)[3] == 13
    for classes, images in ((2, 12), (3, 30), (10, 30), (10, 300)):
        labels = np.arange(images) % classes
        guesses = [labels, 0 * labels, *rng.integers(classes, size=(50, images))]
        assert not any(plain_moves(outcomes(labels, one), classes) for one in guesses)


def test_a_classifiers_advice_is_in_python():
    with pytest.raises(cuecheck.InputError, match="channels=") as raised:
        cuecheck.Classifier(helpers.StripeReader(), channels="cmyk")
    assert "--" not in "".join(traceback.format_exception_only(raised.value))


def test_so_is_that_of_a_warning(data, capsys):
    guesser = helpers.stripe_model(lambda images: images[:, :, 0, 0])
    cuecheck.audit(guesser, data / "test", probes="texture")
    said = capsys.readouterr().err
    assert ("Warning" in said, "mean=" in said, "--" in said) == (True, True, False)

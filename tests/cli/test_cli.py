import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import cuecheck
from cuecheck import plugins
from cuecheck.plugins import Need
from cuecheck.results.finding import Finding
from cuecheck.stats.measures import Contrast, Share
from cuecheck.stats.rules import Rule
from cuecheck.synthetic.planted import AddGratings

import helpers
from helpers import audit_command, command


@pytest.fixture
def photos(striped_folder):
    return Path(shutil.copytree(striped_folder, "photos"))


def imports_of(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cuecheck", *words],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_and_report_do_not_import_torch(photos):
    audit_command(photos, "--out", "out")
    page = Path("out/report.html").read_bytes()
    Path("out/report.html").unlink()
    for words in (["--help"], ["audit", "--help"], ["report", "out"]):
        assert {"typer", "torch"} & imports_of(*words) == {"typer"}
    assert Path("out/report.html").read_bytes() == page


def test_json_is_alone_on_standard_output_and_follows_the_interface(photos):
    Path("noisy.py").write_text("print('hello')\nfrom helpers import StripeReader\n")
    words = "--json", "--probe", "frequency", "--set", "frequency.steps=9"
    done = command("audit", "noisy.py:StripeReader", photos, *words)
    record = json.loads(done.stdout)
    assert record == json.loads(Path("cuecheck-audit/audit.json").read_text())
    assert (record["schema_version"], record["images"]) == (1, {"used": 120, "skipped": []})
    assert record["accuracy"] == {"value": 1, "low": pytest.approx(0.969, abs=1e-3), "high": 1}
    result = record["results"]["frequency"]
    assert (result["status"], result["verdict"]) == ("ok", "relies")
    assert result["classes"]["striped"]["estimates"]["tpr"]["value"] == 1
    assert result["cost"]["backward_images"] == 3 * 9 * (4 + 5 + 4)
    for shown in (
        "coarse = 0, plain = 1, striped = 2",
        "32x32, whole image",
        "Accuracy",
        "Expected",
    ):
        assert shown in done.stderr


def test_a_shortcut_leads_to_mitigate_with_the_same_options(photos):
    done = audit_command(photos, "--size", "32", "--set", "frequency.tolerance=0.02")
    assert "recognises “striped” by a pattern of stripes" in done.stdout
    suggested = shlex.split(done.stdout.split("Next:")[1])
    assert suggested[:6] == [
        "cuecheck",
        "mitigate",
        helpers.MODEL,
        "TRAINING_IMAGES",
        "--test",
        str(photos),
    ]
    assert suggested[-2:] == ["--set", "frequency.tolerance=0.02"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--probe", "frequncy"], "Did you mean 'frequency'"),
        (["--set", "frequency.serach=hfss"], "Did you mean 'search'"),
        (["--set", "frequency.search=best"], "'gradient', 'surrogate', 'hfss' or 'single'"),
        (["--set", "frequency.trials=0"], "frequency.trials cannot be '0'"),
        (["--set", "frequency.classes=cat"], "names 'cat'"),
        (["--set", "frequency.masks=gone.pkl"], "gone.pkl is not a file"),
        (["--set", "steps"], "NAME=VALUE"),
        (["--weights", "w.pt"], "w.pt does not fit"),
        (["--classes", "other.txt"], "does not know: 'striped'"),
        (["--config", "other.txt"], "other.txt is not valid TOML"),
        (["--config", "plan.toml"], "no probe 'nonesuch'"),
        (["--out", "other.txt/out"], "cannot be written"),
    ],
)
def test_bad_input_gives_one_message_before_any_computation(photos, words, message):
    torch.save({"weight": torch.ones(1)}, "w.pt")
    Path("plan.toml").write_text('probes = ["nonesuch"]')
    Path("other.txt").write_text("coarse\nplain\nspotted\n")
    done = command("audit", helpers.MODEL, photos, *words)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
    assert done.stderr.count("Error:") == 1
    assert "Accuracy" not in done.stderr
    assert not Path("cuecheck-audit").exists()


def test_a_missing_folder_is_named():
    done = audit_command("nowhere")
    assert done.exit_code == 2
    assert done.stderr.startswith("Error: nowhere does not exist.")


def test_an_unreadable_image_stops_the_run_or_is_listed(photos):
    assert audit_command(photos, "--out", "before").exit_code == 0  # so that it is cached as sound
    cut = photos / "plain" / "00041.png"
    cut.write_bytes(cut.read_bytes()[:300])
    done = audit_command(photos)
    assert done.exit_code == 2
    assert f"{cut} cannot be read: truncated file" in done.stderr
    images = json.loads(audit_command(photos, "--skip-unreadable", "--json").stdout)["images"]
    listed = {"path": "plain/00041.png", "reason": "truncated file", "label": "plain"}
    assert images == {"used": 119, "skipped": [listed]}


def test_other_results_are_never_overwritten_silently(photos):
    assert audit_command(photos).exit_code == audit_command(photos).exit_code == 0
    kept = Path("cuecheck-audit/audit.json").read_bytes()
    for words in (
        ["--seed", "1"],
        ["--precision", "bf16"],
        ["--std", "0.9"],
        ["--set", "frequency.steps=11"],
    ):
        done = audit_command(photos, *words)
        assert (done.exit_code, "already holds an audit" in done.stderr) == (2, True)
    shutil.copy(photos / "plain" / "00041.png", photos / "plain" / "00042.png")
    assert "with other images" in audit_command(photos).stderr
    assert Path("cuecheck-audit/audit.json").read_bytes() == kept
    assert audit_command(photos, "--overwrite").exit_code == 0


def test_a_wrong_class_order_is_diagnosed(photos):
    Path("classes.txt").write_text("plain\nstriped\ncoarse\n")
    done = audit_command(photos, "--classes", "classes.txt")
    assert (done.exit_code, Path("cuecheck-audit").exists()) == (2, False)
    for shown in ("reordered, 100% would be right", "'coarse' is output 0", "--classes"):
        assert shown in done.stderr
    done = audit_command(photos, "--classes", "classes.txt", "--keep-order")
    assert (done.exit_code, "near or below chance" in done.stdout) == (0, True)


def test_predictions_can_span_only_the_present_classes(photos):
    shutil.rmtree(photos / "plain")
    (photos / "coarse").rename(photos / "plain")  # the model calls these 'coarse'
    Path("classes.txt").write_text("coarse\nplain\nstriped\n")
    for flags, accuracy in (([], 0.5), (["--only-present-classes"], 1)):
        done = audit_command(photos, "--classes", "classes.txt", "--json", "--overwrite", *flags)
        assert json.loads(done.stdout)["accuracy"]["value"] == accuracy


def test_the_command_line_wins_over_the_config(photos):
    Path("plan.toml").write_text(
        'seed = 3\nsize = 32\nmean = [0, 0, 0]\nout = "planned"\nprobe = "frequency"\n'
        '[frequency]\nsteps = 99\nclasses = ["plain", 2]\n'
    )
    words = "--config", "plan.toml", "--seed", "0", "--set", "frequency.steps=10"
    assert command("audit", helpers.MODEL, photos, *words).exit_code == 0
    plan = cuecheck.load_audit("planned").plan
    settings = plan.probes["frequency"].settings
    assert (plan.seed, settings["steps"], settings["classes"]) == (0, 10, ["plain", "2"])


@dataclass(frozen=True)
class Stripes:
    """Accuracy lost to stripes."""

    needs: ClassVar = frozenset({Need.GRADIENTS})
    crash: bool = False

    def measure(self, model, data, run):
        if self.crash:
            raise RuntimeError("it broke")
        edits = {"clean": None, "edited": AddGratings((helpers.STRIPE,), 0.1)}
        found = {name: run.predict(model, data, e)["prediction"] for name, e in edits.items()}
        clean, edited = (Share(column=name, equals="label") for name in edits)
        table = data.table.with_columns(**found)
        gap = Contrast(plus=(clean,), minus=(edited,))
        return Finding("stripes", table, {"gap": gap}, Rule(above={"gap": 0.02}))


@pytest.fixture
def second_probe():
    plugins.register("stripes", revision=1)(Stripes)
    yield
    del plugins.REGISTRY["stripes"]


@pytest.mark.usefixtures("second_probe")
def test_a_new_probe_needs_one_class_and_its_crash_spares_the_rest(photos):
    both = photos, "--probe", "stripes"
    assert "The model relies on stripes." in audit_command(*both, "--out", "fine").stdout
    assert audit_command(*both, "--set", "stripes.crash=true").exit_code == 3
    results = cuecheck.load_audit("cuecheck-audit").results
    assert (results["stripes"].status, results["frequency"].status) == ("failed", "ok")
    assert results["stripes"].reason == "RuntimeError: it broke"


@pytest.mark.usefixtures("second_probe")
def test_an_unmet_need_is_a_skip_unless_the_probe_was_named():
    model = helpers.stripe_model(helpers.Opaque())
    by_default = cuecheck.audit(model, helpers.striped_images(3), quiet=True)
    assert by_default.results["stripes"].status == "skipped"
    with pytest.raises(cuecheck.InputError, match="stripes needs gradients"):
        helpers.quick_audit(model, probes=["stripes", "frequency"])


def test_list_shows_settings_and_models():
    assert "frequency.search" in command("list").stdout
    assert "builtin:small-cnn" in json.loads(command("list", "--json").stdout)["models"]

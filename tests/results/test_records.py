import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import cuecheck
from cuecheck.core.text import harmless
from cuecheck.report.terminal import print_audit

import helpers

FIXTURES = helpers.TESTS / "fixtures"


@pytest.fixture
def saved():
    return Path(shutil.copytree(FIXTURES / "audit-v1", "saved"))


def test_version_1_opens_whole(saved):
    audit = cuecheck.load_audit(saved)
    stored = json.loads((saved / "audit.json").read_text())
    assert audit.model_dump(mode="json", exclude_unset=True) == stored
    assert helpers.verdicts(audit) == {"coarse": "clear", "plain": "clear", "striped": "relies"}
    assert audit.arrays["frequency/masks.npz"]["cores"][2, 21, 25]
    assert all(np.load(file)["format_version"] == 1 for file in saved.rglob("*.npz"))
    assert helpers.command("report", saved).exit_code == 0
    assert "recognises “striped”" in (saved / "report.html").read_text("utf-8")


def test_version_1_masks_can_be_measured_again(saved):
    audit = helpers.quick_audit(settings={"masks": saved / "frequency" / "masks.npz"})
    before, after = (a.arrays["frequency/masks.npz"] for a in (cuecheck.load_audit(saved), audit))
    assert before["masks"].any()
    assert np.array_equal(before["masks"], after["masks"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 99'), "Upgrade"),
        (lambda text: text[:500], "is not a Cuecheck audit"),
        (lambda text: text.replace('"accuracy"', '"x"'), "damaged at 'accuracy'"),
        (lambda text: text.replace("tables/clean", "../clean"), "outside its folder"),
        (lambda text: text.replace("tables/clean", "tables/gone"), "gone.npz cannot be read"),
    ],
)
def test_a_record_that_cannot_be_opened_says_why(saved, change, message):
    (saved / "audit.json").write_text(change((saved / "audit.json").read_text()))
    done = helpers.command("report", saved)
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_users_text_stays_text(capsys):
    names = ["<script>alert(1)</script>", "[bold]R&D\x1b[2J", "AC/DC \"'<5mm"]
    data = helpers.striped_images(40)
    model = cuecheck.Classifier(helpers.StripeReader(), names)
    audit = helpers.quick_audit(model, data.with_table(data.table, names), out="out")
    page = Path("out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert "<5mm" not in page
    assert "AC/DC &#34;&#39;&lt;5mm" in page
    assert set(re.findall(r'(?:src|href)="([^#].{4})', page)) == {"data:"}
    assert "<script" not in audit._repr_html_()
    audit.shortcuts[0].sentence += names[1]
    print_audit(audit, Path("report.html"))
    assert "[bold]R&D\\x1b[2J" in capsys.readouterr().out
    assert harmless("猫 −1", "cp1252") == "\\u732b -1"


def test_the_public_interface():
    names = {
        "Audit",
        "Classifier",
        "Comparison",
        "InputError",
        "compare",
        "export",
        "load_comparison",
        "mitigate",
        "audit",
        "explain",
        "Explanation",
        "load_audit",
        "load_images",
        "load_model",
        "Scan",
        "scan",
    }
    assert set(cuecheck.__all__) == names | {"__version__"}
    assert all(callable(getattr(cuecheck, name)) for name in names)


@pytest.mark.parametrize(
    "kind", ["artefacts", "every-probe", "randomise", "replication", "sampled", "shape", "slices"]
)
def test_every_released_audit_opens_whole_with_a_section_for_each_probe(kind):
    saved = Path(shutil.copytree(FIXTURES / f"audit-v1-{kind}", "saved"))
    audit = cuecheck.load_audit(saved)
    stored = json.loads((saved / "audit.json").read_text())
    assert audit.model_dump(mode="json", exclude_unset=True) == stored
    assert helpers.command("report", saved).exit_code == 0
    ran = [name for name, result in stored["results"].items() if result["status"] == "ok"]
    sections = re.findall('<section id="(.*?)"', (saved / "report.html").read_text("utf-8"))
    assert sorted(sections) == sorted(ran) != []

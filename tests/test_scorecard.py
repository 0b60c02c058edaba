"""benchmarks/scorecard.py: the page follows the results, and measuring resumes."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from statsmodels.stats.proportion import proportion_confint

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS, PAGE = ROOT / "benchmarks", ROOT / "docs" / "scorecard.md"

# Each run saves how many there have been, and fails while a file named `broken` exists.
COUNTER = """
import json, os, pathlib, sys
home, output = pathlib.Path(__file__).parent, pathlib.Path(os.environ["CUECHECK_OUTPUT"])
assert not list(output.iterdir())
if (home / "broken").exists():
    sys.exit(1)
with (home / "runs").open("a") as runs:
    runs.write(sys.argv[1])
figures = {"machine": {}, "torch": "", "run": len((home / "runs").read_text())}
(output / "count.json").write_text(json.dumps(figures))
"""


@pytest.fixture
def scorecard(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("scorecard")


def test_the_page_is_drawn_from_the_results_without_torch():
    code = (
        "import sys; from scoring import page, store\n"
        "sys.stdout.buffer.write(page.drawn(store.RESULTS).encode())\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=BENCHMARKS, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == PAGE.read_bytes(), "Run python benchmarks/scorecard.py --render."


def test_every_study_has_its_script(scorecard):
    for units in scorecard.EXPERIMENTS.values():
        assert all((BENCHMARKS / unit.split()[0]).exists() for unit in units.values())


def test_every_script_is_a_studys_or_is_imported_by_one(scorecard):
    scripts = {file.stem: file.read_text(encoding="utf-8") for file in BENCHMARKS.glob("*.py")}
    commands = [unit for units in scorecard.EXPERIMENTS.values() for unit in units.values()]
    used = {"scorecard", "gpu", *(Path(command.split()[0]).stem for command in commands)}
    for source in scripts.values():
        used |= set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    assert set(scripts) - used == set()


def test_links_to_the_page_reach_a_heading():
    headings = re.findall(r"^#+ (.*)", text := PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}
    wanted = set(re.findall(r"\]\(#([\w-]+)", text))
    for file in (ROOT / "README.md", *PAGE.parent.glob("*.md")):
        wanted |= set(re.findall(r"scorecard\.md#([\w-]+)", file.read_text(encoding="utf-8")))
    assert wanted - anchors == set()


@pytest.mark.parametrize(("count", "total"), [(0, 12), (5, 12), (36, 36)])
def test_intervals_are_wilsons(scorecard, count, total):
    low, high = proportion_confint(count, total, method="wilson")
    assert scorecard.page.rate(count, total).endswith(f"({100 * low:.0f}–{high:.0%})")


def test_a_mark_follows_its_figure(scorecard, tmp_path):
    results = shutil.copytree(BENCHMARKS / "results", tmp_path / "results")
    record = json.loads((file := results / "simplicity" / "lms-5.json").read_text())
    record["saved"]["simplicity-lms-5-1"]["region_auroc"] = 0.777
    file.write_text(json.dumps(record))
    (row,) = re.findall(r"^\| LMS-5 \(Shah.*", scorecard.page.drawn(results), re.MULTILINE)
    assert "0.777" in row
    assert row.endswith("**not reproduced** |")


def test_a_page_without_results_says_so(scorecard, tmp_path):
    assert "Not measured yet: `--only rates`" in scorecard.page.drawn(tmp_path)


@pytest.mark.parametrize("text", ['{"version":1,"sav', "[]", '{"version":2}'])
def test_a_damaged_result_is_named(scorecard, tmp_path, text):
    (file := tmp_path / "unit.json").write_text(text)
    with pytest.raises(SystemExit, match=r"unit\.json.*Restore it"):
        scorecard.store.read(file)


def test_measuring_resumes_and_a_failure_loses_nothing(scorecard, tmp_path, monkeypatch):
    monkeypatch.setattr(scorecard.store, "BENCHMARKS", tmp_path)
    monkeypatch.setattr(scorecard.store, "OUTPUT", tmp_path / "output")
    (tmp_path / "count.py").write_text(COUNTER)
    experiments = {"short": {"a": "count.py a", "b": "count.py b"}, "long": {"c": "count.py c"}}

    def measure(**options):
        failed = scorecard.measure(experiments, tmp_path / "results", **options)
        first = scorecard.store.read(tmp_path / "results" / "short" / "a.json")
        return (tmp_path / "runs").read_text(), first["saved"]["count"]["run"], failed

    assert measure(only=["short"]) == ("ab", 1, [])
    assert measure() == ("abc", 1, [])
    assert measure() == ("abc", 1, [])
    (tmp_path / "broken").touch()
    assert measure(fresh=["short"]) == ("abc", 1, ["count.py a", "count.py b"])
    (tmp_path / "broken").unlink()
    assert measure() == ("abcab", 4, [])

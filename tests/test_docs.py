"""The manual stays true to the code."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from PIL import Image

import cuecheck
from cuecheck.cli import app

import helpers

ROOT = helpers.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def test_the_settings_reference_is_what_the_code_writes():
    written = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))["page"]()
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert page == written, "Run: python docs/write_settings.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", _FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    text = _FENCE.sub("", page.read_text("utf-8"))
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_api_reference_has_every_public_name():
    shown = re.findall(r"^::: cuecheck\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert {*shown, "__version__"} == {*cuecheck.__all__, "transforms"}


def test_the_readme_opens_with_the_measured_figures():
    results = json.loads((ROOT / "benchmarks/results/objects/bar.json").read_text("utf-8"))
    readme = PAGES[0].read_text("utf-8").replace("*", "")
    for name in ("original", "object-teacher", "object-pool"):
        row = results["saved"]["objects-bar"]["rows"][name]
        assert f"| {row['usual']:.0%} | {row['unusual']['value']:.0%} |" in readme


def test_every_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    lines = [
        shlex.split(line, comments=True)
        for page in PAGES
        for language, content in _FENCE.findall(page.read_text("utf-8"))
        for line in content.replace("\\\n", " ").splitlines()
        if language == "sh" and line.startswith("cuecheck ")
    ]
    assert lines
    for _, name, *words in lines:
        commands[name].make_context(name, words)


def test_the_notebook_catches_a_shortcut_and_fixes_it():
    notebook, names = json.loads((ROOT / "examples/quickstart.ipynb").read_text("utf-8")), {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert [shortcut.probe for shortcut in names["audit"].shortcuts] == ["colour"]
    assert (names["audit"].verdict, names["comparison"].advice) == ("relies", "ship")
    assert names["accuracy"]["original"] < 0.2 < 0.9 < names["accuracy"]["fixed"]


def test_the_workflow_trips_its_gate_and_leaves_the_summary_that_it_posts(striped_folder):
    text = (ROOT / "examples" / "gate.yml").read_text("utf-8")
    assert text in (ROOT / "docs" / "gate.md").read_text("utf-8")
    runs = [step["run"] for step in yaml.safe_load(text)["jobs"]["audit"]["steps"] if "run" in step]
    (line,) = (run for run in runs if run.startswith("cuecheck "))
    stand_ins = {"model.onnx": helpers.MODEL, "photos/val": striped_folder}
    words = [stand_ins.get(word, word) for word in shlex.split(line)[1:]]
    done = helpers.command(*words, "--probe=frequency", "--set=frequency.steps=10")
    assert done.exit_code == 1, done.output
    (posted,) = set(re.findall(r"[\w/]+\.md", text))
    assert "takes a shortcut" in Path(posted).read_text("utf-8")


NETWORK = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(3, 12, 8, 8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(12, 2)
    )
"""
# A network of one layer stands in for ResNet-18, and the drawn breeds differ by a tint.
STAND_INS = {
    "import timm": "import runpy",
    'timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(data.classes))': (
        'runpy.run_path("net.py")["build"]()'
    ),
    "lr=1e-3": "lr=1e-2",
    "timm:resnet18.a1_in1k": "net.py:build --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
    "--out audit": "--out audit --probe artefacts --set artefacts.search_images=15",
    "--out fixes": (
        "--out fixes --probe artefacts --set artefacts.search_images=15 --set auto.lle=false "
        "--set auto.rounds=1 --set train.steps=100 --set train.learning_rate=0.02 "
        "--set train.layers=all --set train.batch_size=16 --allow background"
    ),
}


def test_the_tutorial_runs_from_start_to_gate():
    pytest.importorskip("onnxruntime")
    draws = np.random.default_rng(0)
    for split in ("train", "test"):
        for breed, tint in (("Abyssinian", 0), ("Bengal", 1)):
            (folder := Path("pets/images", split, breed)).mkdir(parents=True)
            for number in range(40):
                cells = draws.integers(60, 130, (4, 4, 3), dtype=np.uint8)
                cells[:2, :, 2] += 90 * tint
                Image.fromarray(cells).resize((104, 104)).save(folder / f"{number}.jpg")
    Path("net.py").write_text(NETWORK)
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for written, stand_in in STAND_INS.items():
        assert written in text
        text = text.replace(written, stand_in)

    for language, content in _FENCE.findall(text):
        if language in ("python", "toml"):
            Path(content.splitlines()[0].removeprefix("# ")).write_text(content)
        for line in content.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "python":
                runpy.run_path(*words)
            else:
                done = helpers.command(*words)
                assert done.exit_code == ("# exits with 1" in line), f"{line}\n{done.output}"
    assert cuecheck.load_audit("audit").results["artefacts"].classes["Bengal"].verdict == "relies"
    assert cuecheck.load_audit("gate-old").results["overlay"].verdict == "relies"

"""Plug-ins from another distribution, with the code that docs/plugins.md shows."""

import importlib
import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cuecheck
from cuecheck import extend, plugins
from cuecheck.engine.cache import code_fingerprint

from helpers import MODEL, TESTS, command

PAGE = (TESTS.parent / "docs" / "plugins.md").read_text("utf-8")
FILES = dict(re.findall(r"```(?:python|html)\n(?:#|<!--) (\S+).*?\n(.*?)```", PAGE, re.S))
PROBE = FILES["vignette/probe.py"]
GROUPS = tomllib.loads(re.findall(r"```toml\n(.*?)```", PAGE, re.S)[0])["project"]["entry-points"]

CORNER_READER = """
from helpers import StripeReader

class CornerReader(StripeReader):
    '''Takes any image with a dark rim for the first class.'''

    def forward(self, images):
        rim = images[..., 8:24, 8:24].mean((1, 2, 3)) - images.mean((1, 2, 3))
        return super().forward(images) + 1e4 * (rim[:, None] - 0.03).relu() * rim.new([1, 0, 0])
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on the path, and forgets the last as a new process would."""
    site = tmp_path / "site"
    (info := site / "vignette-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for module in [name for name in sys.modules if name.startswith("vignette")]:
            del sys.modules[module]
        for name in ("vignette", "vignette-aug"):
            plugins.REGISTRY.pop(name, None)
        plugins.CUES.pop("vignette", None)
        importlib.invalidate_caches()
        plugins._import_entry_points.cache_clear()
        code_fingerprint.cache_clear()

    def write(probe=PROBE, alone=False):
        """`alone`, the probe is one file with no cue around it."""
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vignette\nVersion: 1.0\n")
        lines = [f"{name} = {module}" for name, module in GROUPS["cuecheck.plugins"].items()]
        (info / "entry_points.txt").write_text("\n".join(["[cuecheck.plugins]", *lines]))
        files = {"vignette.py": probe} if alone else {**FILES, "vignette/probe.py": probe}
        for name, code in files.items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(code)
        forget()

    yield write
    forget()


def audited(model, data, *words):
    done = command("audit", model, data, "--probe", "vignette", "--json", *words)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)["results"]["vignette"]


@pytest.mark.parametrize(
    ("alone", "told", "column"),
    [
        (True, ["The model relies on vignette."], "vignette excess"),
        (False, ["goes by dark corners.", "lost 40% of their", "dimmed evenly"], "dark corners"),
    ],
)
def test_a_probe_is_listed_run_reported_and_compared(install, striped_folder, alone, told, column):
    install(alone=alone)
    assert "vignette.strength" in command("list").stdout
    Path("corners.py").write_text(CORNER_READER)
    words = "--set", "vignette.strength=0.4", "--out"
    assert audited(MODEL, striped_folder, *words, "sound")["estimates"]["gap"]["value"] == 0
    found = audited("corners.py:CornerReader", striped_folder, *words, "corners")
    assert found["verdict"] == "relies"
    assert found["estimates"]["excess"]["value"] == pytest.approx(2 / 3)  # all but the first class
    page = Path("corners/report.html").read_text("utf-8")
    assert [words for words in told if words not in page] == []
    assert "Accuracy lost to dark corners" in page

    compared = command("compare", "sound", "corners", "--json", "--out", "both")
    cell = json.loads(compared.stdout)["rows"]["corners"]["measures"]["vignette.excess"]
    assert cell["verdict"] == "amplified"
    assert column in Path("both/report.html").read_text("utf-8")


def test_a_remedy_is_listed_trained_saved_and_compared(install, scene_folder):
    install()
    assert "vignette-aug" in json.loads(command("list", "--json").stdout)["remedies"]
    model = "builtin:small-cnn", "--model-arg", "width=2", "--set", "train.steps=3"
    words = "--remedy", "vignette-aug", "--probe", "vignette", "--set", "vignette-aug.chance=1"
    assert command("mitigate", *model, scene_folder, *words, "--out", "fixes").exit_code == 0
    row = cuecheck.load_comparison("fixes").rows["vignette-aug"]
    assert row.training.settings == {"chance": 1}
    assert row.measures["vignette.excess"].value is not None
    plain, remedied = (cuecheck.load_model(f"fixes/models/{n}") for n in ("erm", "vignette-aug"))
    assert not torch.equal(plain.module.head.weight, remedied.module.head.weight)


class CentreAndCorners(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(2, 2)

    def forward(self, images):
        ring = images[..., 10:12, 15:17].mean((1, 2, 3))
        centre, corner = (images[..., at : at + 2, at : at + 2].mean((1, 2, 3)) for at in (15, 0))
        return self.head(5 * torch.stack([centre / ring - 0.8, corner / ring - 0.8], 1))


def test_auto_finds_and_repairs_the_cue(install):
    install()
    draws, side = np.random.default_rng(0), np.linspace(-1, 1, 32)
    for split, count in (("train", 200), ("test", 100)):
        for label in (0, 1):
            (folder := Path("data", split, str(label))).mkdir(parents=True)
            for number in range(count):
                pixels = 0.6 * (1 - 0.12 * label * (side[:, None] ** 2 + side**2))
                pixels[14:18, 14:18] = draws.normal(0.45 + 0.08 * label, 0.02)
                Image.fromarray(np.uint8(255 * pixels)).save(folder / f"{number}.png")
    model = cuecheck.Classifier(CentreAndCorners(), ["0", "1"], size=32)
    settings = {"train": {"layers": "head", "steps": 300, "learning_rate": 0.05, "select": "last"}}
    allow = ["watermark", "colour"]
    rows = cuecheck.mitigate(
        model, "data", probes=["vignette"], settings=settings, allow=allow, quiet=True
    ).rows
    assert "The model relies on: vignette." in rows["auto"].training.notes
    assert rows["auto"].training.edits == ["vignette"]
    cell = rows["auto"].measures["vignette.excess"]
    assert cell.verdict == "reduced"
    assert cell.value < cell.baseline / 2


def test_changed_code_never_meets_its_older_results(install, striped_folder):
    install()
    assert audited(MODEL, striped_folder)["estimates"]["gap"]["value"] == 0
    install(PROBE.replace("shade = self.strength *", "shade = 1 + 0 *"))
    black = audited(MODEL, striped_folder, "--overwrite")
    assert black["estimates"]["gap"]["value"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import absent", "vignette.probe fails to load (ModuleNotFoundError"),
        ('register("vignette"', 'register("colour"', "'colour' is already registered"),
        ("@dataclass(frozen=True)\nclass Vig", "class Vig", "has no @dataclass(frozen=True)"),
        ("needs = frozenset()", "", "has no class variable 'needs'"),
        ("def measure", "def run", "has no method 'measure' or 'apply'"),
        ("strength: float = 0.5", "strength: float", "Add --set vignette.strength=VALUE"),
    ],
)
def test_a_faulty_plug_in_is_named_before_any_work(install, striped_folder, old, new, message):
    install(PROBE.replace(old, new))
    done = command("audit", MODEL, striped_folder)
    assert done.exit_code == 2
    assert message in " ".join(done.stderr.split())


def test_the_page_describes_exactly_the_supported_names():
    cells = re.findall(r"^\| (`.*?) \|", PAGE, re.M)
    described = {name for cell in cells for name in re.findall(r"`(\w+)", cell)}
    assert described == set(extend.__all__) <= set(vars(extend))


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("cuecheck", "Audit Classifier Comparison InputError audit compare mitigate"),
        ("cuecheck", "load_audit load_comparison load_images load_model __version__"),
        ("cuecheck.transforms", "RandomColour RandomOverlay RandomScene RandomWatermark"),
    ],
)
def test_the_names_in_the_first_manual_are_still_there(module, names):
    imported = importlib.import_module(module)
    assert [name for name in names.split() if not hasattr(imported, name)] == []

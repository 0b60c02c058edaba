"""Plug-ins from another distribution, with the code that docs/plugins.md shows."""

import importlib
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import cuecheck
from cuecheck import extend, plugins
from cuecheck.runtime.cache import code_fingerprint
from cuecheck.workflows import building

from helpers import MODEL, TESTS, command

PAGE = (TESTS.parent / "docs" / "plugins.md").read_text("utf-8")
PROBE, REMEDY = re.findall(r"```python\n(.*?)```", PAGE, re.S)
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
    modules = GROUPS["cuecheck.plugins"]

    def forget():
        for name, module in modules.items():
            sys.modules.pop(module, None)
            plugins.REGISTRY.pop(name, None)
        importlib.invalidate_caches()
        building._import_entry_points.cache_clear()
        code_fingerprint.cache_clear()

    def write(probe=PROBE, remedy=REMEDY):
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vignette\nVersion: 1.0\n")
        lines = [f"{name} = {module}" for name, module in modules.items()]
        (info / "entry_points.txt").write_text("\n".join(["[cuecheck.plugins]", *lines]))
        for module, code in zip(modules.values(), (probe, remedy), strict=True):
            (site / f"{module}.py").write_text(code)
        forget()

    yield write
    forget()


def audited(model, data, *words):
    done = command("audit", model, data, "--probe", "vignette", "--json", *words)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)["results"]["vignette"]


def test_a_probe_is_listed_run_reported_and_compared(install, striped_folder):
    install()
    assert "vignette.strength" in command("list").stdout
    Path("corners.py").write_text(CORNER_READER)
    words = "--set", "vignette.strength=0.4", "--out"
    assert audited(MODEL, striped_folder, *words, "sound")["estimates"]["gap"]["value"] == 0
    found = audited("corners.py:CornerReader", striped_folder, *words, "corners")
    assert found["verdict"] == "relies"
    assert found["estimates"]["excess"]["value"] == pytest.approx(2 / 3)  # all but the first class
    page = Path("corners/report.html").read_text("utf-8")
    assert "The model relies on vignette." in page
    assert "Accuracy lost to dark corners" in page

    compared = command("compare", "sound", "corners", "--json", "--out", "both")
    cell = json.loads(compared.stdout)["rows"]["corners"]["measures"]["vignette.excess"]
    assert cell["verdict"] == "amplified"
    assert "vignette excess" in Path("both/report.html").read_text("utf-8")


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


def test_changed_code_never_meets_its_older_results(install, striped_folder):
    install()
    assert audited(MODEL, striped_folder)["estimates"]["gap"]["value"] == 0
    install(PROBE.replace("shade = self.strength *", "shade = 1 + 0 *"))
    black = audited(MODEL, striped_folder, "--overwrite")
    assert black["estimates"]["gap"]["value"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import absent", "vignette fails to load (ModuleNotFoundError"),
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
        ("cuecheck.plugins", "Job Planned Probe Remedy register"),
        ("cuecheck.core.errors", "UnmetNeedError"),
        ("cuecheck.core.need", "Need"),
        ("cuecheck.results.finding", "Finding"),
        ("cuecheck.stats.measures", "Contrast Share"),
        ("cuecheck.stats.rules", "Rule"),
        ("cuecheck.training.context", "Context"),
        ("cuecheck.training.objective", "Objective Step Student"),
        ("cuecheck.treatments.redrawing", "Unconditional"),
        ("cuecheck.workflows.binding", "Bound bind common_size"),
    ],
)
def test_what_the_first_release_and_its_examples_imported_is_still_there(module, names):
    imported = importlib.import_module(module)
    assert [name for name in names.split() if not hasattr(imported, name)] == []

"""The core knows no cue by name, so a new one needs only its own folder."""

import ast
import re
from pathlib import Path

import pytest

import cuecheck
from cuecheck import plugins

SOURCE = Path(cuecheck.__file__).parent
MAY_NAME_CUES = ("cues/", "synthetic/", "workflows/demo.py", "transforms.py")
CORE = [
    file
    for file in sorted(SOURCE.rglob("*.*"))
    if file.suffix in (".py", ".html")
    and not file.relative_to(SOURCE).as_posix().startswith(MAY_NAME_CUES)
]
# These have no everyday sense, so they may not even be part of a longer name or of a sentence.
TELLING = re.compile("watermark|artefact|backdoor|carton|stylize|cue.conflict", re.IGNORECASE)
# Words that are spelled like a probe's name, and mean something else.
HOMONYMS = {
    "data/published.py": {"background"},  # a label of UrbanCars
    "models/labels.py": {"background"},  # output 0 of ImageNet models from TensorFlow
    "models/sources.py": {"border"},  # a crop mode of timm
    "plugins.py": {"colour"},  # the spelling of every name
    "remedies/groups.py": {"groups"},  # a buffer
    "remedies/lle.py": {"shift"},  # the paper's word for an edit
    "scanning/copies.py": {"colour"},  # a part of an image's sketch
    "stats/measures.py": {"texture"},  # a value in a saved measure
    "training/adversarial.py": {"adversarial"},  # an attribute of a probe, not the remedy
    "workflows/mitigation/retest.py": {"shift"},  # a measure of log-odds, not the probe
}


@pytest.fixture(scope="module")
def names():
    """Of every family, and of each probe, scan and remedy in one."""
    every = [p for kind in ("probe", "scan", "remedy") for p in plugins.plugins(kind).values()]
    own = {p.name for p in every if p.build.__module__.startswith("cuecheck.cues.")}
    return own | {cue.package.rpartition(".")[2] for cue in plugins.cues()}


def mentions(code, names, template=False):
    """Strings that are a name or one of its settings, and any code that holds a telling word."""
    if template:
        logic = " ".join(re.findall(r"{%.*?%}|{{.*?}}", code, re.DOTALL))
        strings, words = re.findall(r'"([^"]*)"', logic), [code]
    else:
        tree = ast.parse(code)
        prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        nodes = [node for node in ast.walk(tree) if id(node) not in prose]
        strings = [n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str]
        fields = ("id", "attr", "name", "arg", "module")
        words = strings + [str(getattr(node, field, "")) for node in nodes for field in fields]
    setting = re.compile(rf"(?:^|--probe |--set )({'|'.join(names)})(?:$|\.\w)")
    named = {found[1] for text in strings if (found := setting.search(text))}
    return named | {found.lower() for word in words for found in TELLING.findall(word)}


def test_no_module_of_the_core_names_a_cue(names):
    found = {
        name: named
        for file in CORE
        if (
            named := mentions(file.read_text("utf-8"), names, file.suffix == ".html")
            - HOMONYMS.get(name := file.relative_to(SOURCE).as_posix(), set())
        )
    }
    assert len(CORE) > 100
    assert not found, str(found)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ('if probe == "colour": pass', {"colour"}),
        ('settings["frequency.steps"]', {"frequency"}),
        ("def outcomes(logits, carton): pass", {"carton"}),
        ('"""As for a watermark."""\nmessage = "The colour mode is unknown."', set()),
    ],
)
def test_the_check_sees_a_name_however_it_is_used(code, named, names):
    assert mentions(code, names) == named


def test_every_probe_and_scan_has_a_view_in_its_own_family():
    for kind, views in (("probe", "views"), ("scan", "scan_views")):
        homes = {name: cue.package for cue in plugins.cues() for name in getattr(cue, views)}
        known = plugins.plugins(kind)
        assert homes == {name: p.build.__module__.rpartition(".")[0] for name, p in known.items()}

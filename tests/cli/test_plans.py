from pathlib import Path

import pytest

from cuecheck import InputError
from cuecheck.cli.options import AuditOptions, gather

CLEAN = AuditOptions(
    probe=["groups"],
    skip_unreadable=True,
    value_range="0,4095",
    column={"attribute": "sex,site"},
    set={"groups.tolerance": 0.1},
)
TEXT = """probe = ["groups"]
skip_unreadable = true
value_range = "0,4095"
[column]
attribute = "sex,site"
[set]
"groups.tolerance" = 0.1
"""


def read(text, encoding="utf-8"):
    Path("plan.toml").write_bytes(text.encode(encoding))
    return gather(AuditOptions, {}, Path("plan.toml"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "  \r\n\r\n"),
        ("\n", "\r"),
        ('probe = ["groups"]', '# My plan\n  Probes="groups"'),
        ("skip_unreadable", "--skip-unreadable"),
        ("skip_unreadable", '"Skip unreadable"'),
        ('"0,4095"', "[0, 4095]"),
        ('"sex,site"', '["sex", "site"]'),
        ('[column]\nattribute = "sex,site"', 'columns = ["attribute=sex", "attribute=site"]'),
        ('[set]\n"groups.tolerance"', "[groups]\ntolerance"),
        ('[set]\n"groups.tolerance"', "[Settings]\ngroups.tolerance"),
    ],
)
def test_a_plan_as_people_write_it(old, new):
    assert read(TEXT.replace(old, new)) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(encoding):
    assert read(TEXT, encoding) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My plan\nseed = 1", "line 1.*start a title or a comment with #"),
        ("probe = \u201cgroups\u201d", "a word processor's quotes"),
        ("quiet = True", "true and false in lower case"),
        ('out = "C:\\Users\\me"', "single quotes"),
        ('out = "runs\\new"', "single quotes"),
        ("sede = 1", "Did you mean 'seed'"),
        ("seed = 1\nSeed = 2", "twice"),
        ('seed = "one"', "'seed' is wrong"),
        ("x = " + "[" * 5000, "not valid TOML"),
        ("#" * 1_000_001, "too large for a plan"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_plan_names_its_fault(text, message):
    with pytest.raises(InputError, match=rf"plan\.toml.*{message}"):
        read(text)

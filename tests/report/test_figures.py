"""Figures carry their unit, and say what they were measured on."""

import re

import numpy as np
import pytest
from PIL import Image

import cuecheck
from cuecheck.plugins import view_of
from cuecheck.report import numbers, pictures
from cuecheck.report.page import render
from cuecheck.report.pictures import line_chart
from cuecheck.report.scan import render_scan
from cuecheck.stats.intervals import Estimate

import helpers


def saved(name):
    return cuecheck.load_audit(helpers.TESTS / "fixtures" / name)


def section(page, name):
    return page.partition(f'<section id="{name}">')[2].partition("</section>")[0]


@pytest.mark.parametrize(
    ("unit", "written", "tolerance"),
    [
        ("%", "73.5% (0.0% to 80.1%)", "3%"),
        ("points", "73.5 points (0.0 to 80.1)", "3 points"),
        ("", "0.735 (0.000 to 0.801)", "0.03"),
    ],
)
def test_a_figure_is_written_with_its_unit(unit, written, tolerance):
    assert numbers.with_interval(Estimate(value=0.735, low=-1e-5, high=0.8012), unit) == written
    assert numbers.with_interval(Estimate(), unit) == "–"
    assert numbers.bound(0.03, unit) == tolerance


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ((0.25, 0.2, 0.3), "lowers accuracy by 25.0 points (20.0 to 30.0)"),
        ((-0.25, -0.3, -0.2), "raises accuracy by 25.0 points (20.0 to 30.0)"),
        (
            (-0.014, -0.033, 0.005),
            "leaves accuracy about the same (between 0.5 points lower and 3.3 higher)",
        ),
        (
            (0.25, -0.02, 0.48),
            "seems to lower accuracy by 25.0 points (between 48.0 points lower and 2.0 higher)",
        ),
        ((None, None, None), "has an unknown effect on accuracy"),
    ],
)
def test_a_cost_gives_its_direction_in_words(loss, said):
    value, low, high = loss
    assert numbers.cost(Estimate(value=value, low=low, high=high)) == said


def test_a_search_that_found_nothing_says_what_it_looked_for():
    audit = saved("audit-v1-every-probe")
    (clear,) = view_of("frequency").headlines(audit, audit.results["frequency"])
    assert re.match(r"The search looked for .* 2% .* It found no such set\.", clear.detail)


def test_a_scan_writes_a_figure_alike_in_its_summary_and_its_table():
    page = render_scan(saved("scan-v1"))
    summarised = re.findall(r"a simple classifier labels (\S+) of the images", page)
    assert summarised == re.findall(r'All classes at once.*?"gauge"><div><b>(.*?)<', page)
    assert summarised[:2] == ["66.5%", "67.3%"]
    # The interval of its class c is above the tolerance, and only the control keeps it open.
    assert "The score is about as high with shuffled labels" in section(page, "attributes")


def test_samples_and_brief_searches_are_named_where_their_figures_stand():
    page = render(saved("audit-v1-sampled"))
    assert page.partition("<section id=")[0].count("on a sample of 100 images") == 3
    rows = re.findall(r"<td>([^<]*)<small>a sample of 100", section(page, "background"))
    assert rows == ["Border only", "Centre only"]
    brief = re.findall(r"<td>(\w+)<small>brief search", section(page, "frequency"))
    assert set(brief) == {"coarse", "plain"}
    assert "The search was brief; --thorough" in page
    assert not re.search("a sample of|brief search", render(saved("audit-v1-every-probe")))


def test_search_curves_leave_out_the_brief_searches():
    audit = saved("audit-v1-sampled")
    _, cores, _ = view_of("frequency").section(audit, audit.results["frequency"])["charts"]
    striped = audit.arrays["frequency/curves.npz"]["cores"][2:]
    assert cores.line == line_chart("", "", striped).line


def test_signed_maps_keep_their_order_in_grey(monkeypatch):
    monkeypatch.setattr(pictures, "picture", lambda pixels: Image.fromarray(pixels).convert("L"))
    values = np.array([[-1, -0.5, 0, 0.5, 1]])
    image = np.full((1, 5, 3), 128, np.uint8)
    for drawn in (pictures.signed_picture(values), pictures.heat_picture(image, values, 1, 1)):
        assert (np.diff(np.asarray(drawn, int)) > 30).all()

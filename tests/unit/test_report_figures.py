"""Figures carry their unit, and say what they were measured on."""

import re

import numpy as np
import pytest
from PIL import Image

import cuecheck
from cuecheck.report import frequency, numbers, pictures
from cuecheck.report.charts import line_chart
from cuecheck.report.page import render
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


def test_a_scan_writes_a_figure_alike_in_its_summary_and_its_table():
    page = render_scan(saved("scan-v1"))
    summarised = re.findall(r"Balanced accuracy is (\S+),", page)
    assert summarised == re.findall(r'All classes at once.*?"gauge"><div><b>(.*?)<', page)
    assert summarised[:2] == ["66.5%", "67.3%"]
    # The interval of its class c is above the tolerance, and only the control keeps it open.
    assert "Shuffled labels do about as well." in section(page, "attributes")


def test_samples_and_brief_searches_are_named_where_their_figures_stand():
    page = render(saved("audit-v1-sampled"))
    assert page.partition("<section id=")[0].count("on a sample of 100 images") == 3
    rows = re.findall(r"<td>([^<]*)<small>a sample of 100", section(page, "background"))
    assert rows == ["Border only", "Centre only"]
    brief = re.findall(r"<td>(\w+)<small>brief search", section(page, "frequency"))
    assert set(brief) == {"coarse", "plain"}
    assert "It was brief; --thorough" in page
    assert not re.search("a sample of|brief search", render(saved("audit-v1-every-probe")))


def test_search_curves_leave_out_the_brief_searches():
    audit = saved("audit-v1-sampled")
    _, cores, _ = frequency.section(audit, audit.results["frequency"], False)["charts"]
    striped = audit.arrays["frequency/curves.npz"]["cores"][2:]
    assert cores.line == line_chart("", "", striped).line


def test_signed_maps_keep_their_order_in_grey(monkeypatch):
    monkeypatch.setattr(pictures, "picture", lambda pixels: Image.fromarray(pixels).convert("L"))
    values = np.array([[-1, -0.5, 0, 0.5, 1]])
    image = np.full((1, 5, 3), 128, np.uint8)
    for drawn in (pictures.signed_picture(values), pictures.heat_picture(image, values, 1, 1)):
        assert (np.diff(np.asarray(drawn, int)) > 30).all()

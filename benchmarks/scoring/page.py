"""Draws the scorecard from its templates and a folder of results. It needs no torch."""

import re
import statistics
from pathlib import Path

import jinja2

from cuecheck.stats.intervals import wilson

from scoring.reading import Results

_Z = statistics.NormalDist().inv_cdf(0.975)


def fixed(value, digits=2):
    return f"{value:z.{digits}f}".replace("-", "−")


def points(share, digits=1):
    return fixed(100 * share, digits)


def rate(count, total):
    """With its 95% Wilson interval."""
    if not total:
        return "none"
    low, high = wilson(count / total, total, _Z)
    return f"**{count}/{total}** ({points(low, 0)}–{points(high, 0)}%)"


def flagged(audits):
    return rate(sum(audit["verdict"] == "relies" for audit in audits), len(audits))


def where(rows, **wanted):
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def hardware(unit):
    machine = unit["machine"]
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return f"{machine['cpu']}, {machine['cores']} cores, {threads}; torch {unit['torch']}"


def drawn(folder):
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    filters = (fixed, points, flagged, where, hardware, statistics.median, statistics.stdev)
    templates.filters |= {each.__name__: each for each in filters} | {"mean": statistics.fmean}
    results = Results(folder)
    templates.globals |= {"results": results, "rate": rate}
    return re.sub(r"\n{3,}", "\n\n", templates.get_template("page.md").render()).strip() + "\n"

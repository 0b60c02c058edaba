"""An audit's report, and the templates of all pages. A page needs no network and no script."""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from cuecheck.core.text import FILES, counted, duration, shareable
from cuecheck.plugins import template_of, view_of
from cuecheck.report import answer, heat_maps, numbers, pictures
from cuecheck.report.answer import next_step
from cuecheck.report.numbers import Titles
from cuecheck.report.pictures import example_cells, numbered
from cuecheck.results.explanation import ExplanationRecord
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult

# Every verdict has a mark as well as a colour.
_MARKS = {
    "relies": "▲",
    "amplified": "▲",
    "reduced": "▼",
    "unchanged": "=",
    "inconclusive": "?",
    "offered": "!",
    "failed": "×",
    "recommended": "★",
    "clear": "✓",
    "better": "↑",
    "worse": "↓",
    "ship": "✓",
    "label": "!",
    "collect": "▲",
}


def _cue_template(name: str) -> str | None:
    """Reads the template `PACKAGE:FILE`. Any other name is left to the next loader."""
    package, _, file = name.rpartition(":")
    return resources.files(package).joinpath(file).read_text("utf-8") if package else None


def _shareable(value: object) -> object:
    """Takes private paths out of every value on a page. Markup's own values are done."""
    if hasattr(value, "__html__") or isinstance(value, int | float):
        return value
    return text if (text := str(value)).startswith("data:image/") else shareable(text)


@functools.cache
def template(name: str, **filters: Callable[..., Any]) -> jinja2.Template:
    """Compiles a page, with any filters of its own, once: that is most of the time it takes."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.FunctionLoader(_cue_template), jinja2.PackageLoader("cuecheck.report")]
        ),
        autoescape=True,
        finalize=_shareable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        accuracy=numbers.accuracy,
        bound=numbers.bound,
        counted=counted,
        decimal=numbers.decimal,
        duration=duration,
        figure=numbers.figure,
        gauge_top=numbers.gauge_top,
        interval=numbers.interval,
        outcome=numbers.outcome,
        percent=numbers.percent,
        with_interval=numbers.with_interval,
        worst_first=numbers.worst_first,
        **filters,
    )
    environment.globals.update(frame=pictures, marks=_MARKS)
    return environment.get_template(name)


def render(audit: AuditRecord) -> str:
    pictured = audit.pictured
    ranked = sorted(
        audit.results.items(),
        key=lambda item: numbers.VERDICT_ORDER.index(numbers.outcome(item[1])),
    )
    sections = {
        name: _section(name, audit, result) for name, result in ranked if result.status == "ok"
    }
    return template("audit.html").render(
        audit=audit,
        pictured=pictured,
        files=FILES,
        titles=Titles(audit),
        model_name=answer.model_name(audit),
        answer=answer.answer_of(audit),
        shortcuts=[
            {
                "found": shortcut,
                "consequence": answer.consequence(shortcut),
                "symptoms": answer.symptoms(shortcut),
                "examples": _changed_answers(audit, number) if pictured else [],
            }
            for number, shortcut in enumerate(audit.shortcuts)
        ],
        others=answer.others(audit),
        next_step=next_step(audit),
        sections=sections,
        galleries=heat_maps.galleries(audit),
    )


def render_explanation(
    record: ExplanationRecord, pixels: NDArray[np.uint8], overlays: NDArray[np.uint8]
) -> str:
    cells = [
        {
            "picture": pictures.picture(plain),
            "heat": pictures.picture(heated),
            "place": heat_maps.place_of(image),
            "finding": heat_maps.audit_finding(image),
        }
        for image, plain, heated in zip(record.images, pixels, overlays, strict=True)
    ]
    return template("explanation.html").render(record=record, cells=cells)


def _section(name: str, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
    """Returns what a probe's template gets. A probe without one gets a table of estimates."""
    view, shown = view_of(name), audit.arrays.get(result.exhibits.get(EXAMPLES, ""), {})
    paired = audit.pictured and "conditions" in shown
    return {
        "template": template_of(name),
        "details": view.read(result),
        "examples": example_cells(shown, Titles(audit)) if paired else [],
        "sample": numbers.sample_size(audit, result),
        **view.section(audit, result),
    }


def _changed_answers(audit: AuditRecord, number: int) -> list[list[dict[str, Any]]]:
    """Returns a shortcut's pictures, before and after the edit that equalises it."""
    shown = numbered(audit.arrays.get(audit.shortcut_examples or "", {}), number)
    return example_cells(shown, Titles(audit)) if shown else []

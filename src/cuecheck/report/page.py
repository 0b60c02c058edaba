"""One HTML file that needs no network and no script."""

import jinja2

from cuecheck.core.text import counted, duration
from cuecheck.report import charts, frequency, numbers
from cuecheck.report.advice import next_step
from cuecheck.report.summary import headlines
from cuecheck.results.record import AuditRecord

_SECTIONS = {"frequency": frequency.section}  # any other probe gets a table of its estimates


def render(audit: AuditRecord) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cuecheck.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        accuracy=numbers.accuracy,
        counted=counted,
        decimal=numbers.decimal,
        duration=duration,
        interval=numbers.interval,
        outcome=numbers.outcome,
        percent=numbers.percent,
        with_interval=numbers.with_interval,
        worst_first=numbers.worst_first,
    )
    environment.globals["frame"] = charts
    sections = {
        name: _SECTIONS[name](audit, result)
        for name, result in audit.results.items()
        if name in _SECTIONS and result.status == "ok"
    }
    return environment.get_template("audit.html").render(
        audit=audit,
        titles=audit.class_titles(),
        headlines=headlines(audit),
        next_step=next_step(audit),
        sections=sections,
    )

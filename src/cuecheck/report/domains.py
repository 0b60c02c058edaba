"""A leave-one-domain-out evaluation, for the terminal and as one HTML file."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from cuecheck.core.text import counted
from cuecheck.report.comparison.output import print_tables
from cuecheck.report.numbers import decimal
from cuecheck.report.page import template
from cuecheck.report.terminal import Printer
from cuecheck.results.domains import Chosen, DomainRecord, DomainRow, HeldOut, OverSeeds

ORACLE = (
    "Oracle selection: settings were chosen on images of the held-out domain. These figures "
    "are therefore too good, so do not use them to choose a remedy."
)


def in_points(found: OverSeeds | None, signed: bool = False, unit: str = "") -> str:
    if found is None:
        return ""
    text = decimal(100 * found.mean, 1)
    sign = "+" if signed and round(100 * found.mean, 1) > 0 else ""
    error = "" if found.standard_error is None else f" ± {100 * found.standard_error:.1f}"
    return sign + text + unit + error


def protocol(record: DomainRecord) -> list[str]:
    """Explains the figures, in sentences."""
    by = "the held-out domain (oracle)" if record.oracle else "the training domains"
    return [
        "Each domain, or source of images, was held out in turn while a model trained on the "
        "others. The figures are that model's accuracy, in percent, on 80% of the held-out domain.",
        f"After ± is the standard error over {counted(record.seeds, 'seed')}, each with its own "
        "splits and training. It does not cover other images or other domains."
        if record.standard_error_over
        else "With one seed there is no standard error. --set train.seeds=3 gives one.",
        f"Each model is the best of {record.trials} trials with different settings, chosen by "
        f"accuracy on the 20% of images set aside from {by}."
        if record.trials > 1
        else "Only the given settings were tried.",
    ]


def settings_of(chosen: Chosen) -> str:
    return ", ".join(f"{name}={_plain(value)}" for name, value in chosen.settings.items())


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_plain, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def figures(record: DomainRecord, row: DomainRow, change: bool) -> list[OverSeeds | None]:
    """Returns a row's accuracy, or its `change`, in each held-out domain and then on average."""
    parts: list[HeldOut | DomainRow] = [*(row.domains[name] for name in record.held_out), row]
    return [part.difference if change else part.accuracy for part in parts]


def render(record: DomainRecord, linked: bool = True) -> str:
    """Draws the page. `linked` is false where relative links lead nowhere, as in a notebook."""
    page = template("domains.html", in_points=in_points, settings_of=settings_of, quote=quote)
    return page.render(
        record=record, protocol=protocol(record), oracle=ORACLE, figures=figures, linked=linked
    )


def print_domains(record: DomainRecord, report_path: Path) -> None:
    out, (what, *how) = Printer(), protocol(record)
    out.line()
    if record.oracle:
        out.line(ORACLE, "bold yellow")
    out.line(f"{what} Each change is from {record.baseline}, on the same images.")
    _print_accuracies(out, record)
    if record.trials > 1:
        _print_settings(out, record)
    for name, row in record.rows.items():
        if row.failure is not None:
            out.line(f"{name} failed. {row.failure}", "bold red")
        for probe, reason in row.failed_probes().items():
            out.line(f"The {probe} probe failed on {name}. {reason}", "bold red")
    for warning in record.warnings:
        out.line(f"Warning: {warning}", "yellow")
    for sentence in how:
        out.line(sentence, "dim")
    out.line(f"Report: {report_path}", "bold")


def _print_accuracies(out: Printer, record: DomainRecord) -> None:
    names, lines = [], []
    for name, row in record.rows.items():
        if row.failure is not None:
            continue
        names.append(out.text(name + " (oracle)" * record.oracle))
        found = [*figures(record, row, False), row.training_domains_accuracy]
        lines.append([out.text(in_points(each)) for each in found])
        if name != record.baseline:
            names.append(out.text("  change", "dim"))
            changes = [*figures(record, row, True), None]
            lines.append([out.text(in_points(each, signed=True), "dim") for each in changes])
    headings = [*([name] for name in record.held_out), ["Mean"], ["Training", "domains"]]
    columns = [(heading, [line[at] for line in lines]) for at, heading in enumerate(headings)]
    print_tables(out, names, columns)


def _print_settings(out: Printer, record: DomainRecord) -> None:
    out.line("Chosen settings" + " (oracle)" * record.oracle, "bold")
    for name, row in record.rows.items():
        for domain, held in row.domains.items():
            for seed, chosen in enumerate(held.chosen, 1):
                which = f"{name} without {domain}" + f", seed {seed}" * (record.seeds > 1)
                out.line(f"{which}: trial {chosen.trial}, {settings_of(chosen)}")
    out.line()

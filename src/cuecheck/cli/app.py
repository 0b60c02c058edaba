"""The Typer application, which lists every command."""

from typing import Annotated

import typer

from cuecheck.cli.audit import audit
from cuecheck.cli.compare import compare, report
from cuecheck.cli.explain import explain
from cuecheck.cli.mitigate import mitigate
from cuecheck.cli.scan import scan
from cuecheck.cli.tools import cache, demo, export, list_plugins, make
from cuecheck.core.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cuecheck {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Find, measure and fix shortcut learning in image classifiers."""


for command in (audit, scan, explain, mitigate, export, report, compare, make, cache):
    app.command()(command)
app.command("list")(list_plugins)
app.command()(demo)

"""The `cuecheck` command. Heavy imports wait inside the commands, so that --help is instant."""

import gc
from typing import Annotated

import typer

from cuecheck.cli.commands import audit, explain, mitigate, scan
from cuecheck.cli.tools import cache, compare, demo, export, list_plugins, make, report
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


def main() -> None:
    gc.set_threshold(50_000)  # at Python's 700, importing torch sweeps the heap many times
    try:
        app(prog_name="cuecheck")
    finally:
        gc.freeze()  # or Python would sweep all of torch once more as it exits

"""What the commands have in common: options, exit codes and the handling of bad input."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from cuecheck.core.errors import InputError
from cuecheck.core.text import harmless

GATE_TRIPPED, BAD_INPUT, PROBE_FAILED, INTERRUPTED = 1, 2, 3, 130


def option(panel: str, meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=meaning, metavar=metavar, rich_help_panel=panel, show_default=False
    )


Json = Annotated[bool, option("Results", "Print the record, alone, on standard output.", "--json")]
Overwrite = Annotated[bool, option("Results", "Replace other results in --out.", "--overwrite")]
Quiet = Annotated[bool, option("Results", "Show no preflight or progress.", "--quiet")]
Seed = Annotated[int | None, option("Running", "Seeds every draw. Default: 0.", metavar="N")]
Device = Annotated[str | None, option("Running", "cpu, cuda, cuda:N or mps. Default: the best.")]


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Keeps standard output for results, whatever a user's model prints."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except InputError as error:
        print(harmless(f"Error: {error}", sys.stderr.encoding), file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from error
    except KeyboardInterrupt as error:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from error

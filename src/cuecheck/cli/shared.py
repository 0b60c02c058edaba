"""What the commands have in common: options, exit codes and the handling of bad input."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from cuecheck.core.errors import InputError, ProcessError
from cuecheck.core.text import harmless
from cuecheck.runtime import torchrun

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
def working(joining: bool = False) -> Iterator[None]:
    """Keeps standard output for results, whatever a user's model prints.

    With `joining`, the processes that torchrun started end alike, and only the first prints.
    """
    place = torchrun.place() if joining else None
    if place and place.rank:
        sys.stdout = sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    try:
        with (
            _interruptible(),
            contextlib.redirect_stdout(sys.stderr),
            contextlib.ExitStack() as job,
        ):
            if place:
                from cuecheck.runtime.launch import leave_together, under_torchrun

                atexit.register(leave_together, job.enter_context(under_torchrun()))
            yield
    except (InputError, ProcessError) as error:
        print(harmless(f"Error: {error}", sys.stderr.encoding), file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else PROBE_FAILED) from error
    except KeyboardInterrupt as error:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from error


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C ends as `KeyboardInterrupt`, even if a library's import made another error of it."""
    presses = 0

    def pressed(*_: object) -> None:
        nonlocal presses
        if (presses := presses + 1) > 1:  # tidying up is taking too long, and a kill is safe
            os.write(2, b"Stopped. Repeat the command to resume.\n")
            os._exit(INTERRUPTED)
        raise KeyboardInterrupt

    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours := usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, pressed)
    try:
        yield
    except Exception as error:
        if presses:
            raise KeyboardInterrupt from error
        raise
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)

"""What the commands have in common: options, exit codes and the handling of bad input."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from cuecheck.core.errors import InputError, ProcessError
from cuecheck.core.text import harmless
from cuecheck.engine.processes import torchrun_place

GATE_TRIPPED, BAD_INPUT, PROBE_FAILED, INTERRUPTED = 1, 2, 3, 130

Command = Callable[..., None]

Model = Annotated[
    str,
    typer.Argument(
        help="timm:NAME, torchvision:NAME, hf:NAME, clip:NAME, builtin:NAME, FILE.py:FUNCTION, "
        "FILE.onnx, FILE.pt2 or a folder"
    ),
]


def option(panel: str, meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=meaning, metavar=metavar, rich_help_panel=panel, show_default=False
    )


Json = Annotated[bool, option("Results", "Print the record, alone, on standard output.", "--json")]
Overwrite = Annotated[bool, option("Results", "Replace other results in --out.", "--overwrite")]
Quiet = Annotated[bool, option("Results", "Show no preflight or progress.", "--quiet")]
Seed = Annotated[int | None, option("Running", "Seeds every draw. Default: 0.", metavar="N")]
Device = Annotated[str | None, option("Running", "cpu, cuda, cuda:N or mps. Default: the best.")]
NoImages = Annotated[bool, option("Results", "Show and save none of your images.", "--no-images")]
KeepOrder = Annotated[
    bool, option("Model", "Go on, though its answers fit another class order.", "--keep-order")
]
Columns = Annotated[
    list[str] | None,
    option("Data", "Repeatable. As in label=breed or unit=patient.", metavar="ROLE=NAME"),
]
MaskValues = Annotated[
    str | None, option("Data", "The values that mark the object, as in 1,3.", metavar="LIST")
]
Root = Annotated[Path | None, option("Data", "Where a manifest's paths start. Default: beside it.")]
Processes = Annotated[
    int | None, option("Running", "To share the work: one a GPU. Default: 1.", metavar="N")
]

# Groups of options for `takes`, by their names in `options.py`.
PROBING: dict[str, object] = {
    "probe": Annotated[
        list[str] | None,
        option(
            "Probes",
            "Repeatable; also default or all. Default: the quick ones that can run.",
            metavar="NAME",
        ),
    ],
    "set": Annotated[
        list[str] | None,
        option("Probes", "Repeatable. See: cuecheck list", "--set", metavar="OWNER.NAME=VALUE"),
    ],
    "allow": Annotated[
        list[str] | None,
        option("Probes", "Repeatable. A legitimate cue: measured, never flagged.", metavar="CUE"),
    ],
    "thorough": Annotated[bool, option("Probes", "Never stop early above 64 px.", "--thorough")],
    "config": Annotated[Path | None, option("Probes", "These options in a TOML file.")],
}
MODEL: dict[str, object] = {
    "weights": Annotated[Path | None, option("Model", "A checkpoint or safetensors file.")],
    "size": Annotated[str | None, option("Model", "224, or HEIGHTxWIDTH.")],
    "crop": Annotated[float | None, option("Model", "Central share kept; 1 is everything.")],
    "resize": Annotated[
        str | None, option("Model", "Scale to this short side or HxW, then crop.", metavar="PIXELS")
    ],
    "interpolation": Annotated[
        str | None, option("Model", "nearest, bilinear, bicubic or lanczos.")
    ],
    "channels": Annotated[str | None, option("Model", "What the network takes: rgb, bgr or grey.")],
    "mean": Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")],
    "std": Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")],
    "classes": Annotated[Path | None, option("Model", "Class names in output order.")],
    "model_arg": Annotated[
        list[str] | None, option("Model", "Repeatable. For its constructor.", metavar="NAME=VALUE")
    ],
    "ema": Annotated[bool, option("Model", "Use the checkpoint's EMA weights.", "--ema")],
    "trust": Annotated[bool, option("Model", "Allow a file that can run code.", "--trust")],
}
DECODING: dict[str, object] = {
    "value_range": Annotated[
        str | None,
        option("Data", "Of 12-bit or float images, as in 0,4095.", metavar="BLACK,WHITE"),
    ],
    "max_pixels": Annotated[
        int | None, option("Data", "In one image. Default: 178956970.", metavar="N")
    ],
    "loader": Annotated[
        str | None,
        option("Data", "Your own decoder, from path to image.", metavar="FILE.py:FUNCTION"),
    ],
    "skip_unreadable": Annotated[
        bool, option("Data", "Leave out and list unreadable images.", "--skip-unreadable")
    ],
}
OUTPUT: dict[str, object] = {"as_json": Json, "overwrite": Overwrite, "quiet": Quiet}
RUNNING: dict[str, object] = {
    "device": Device,
    "precision": Annotated[
        str | None, option("Running", "fp32, bf16 or fp16. Default: the fastest that agrees.")
    ],
    "batch_size": Annotated[
        int | None,
        option(
            "Running", "Images scored at once; training has train.batch_size. Default: by device."
        ),
    ],
}


def takes(**options: object) -> Callable[[Command], Command]:
    """Adds options to a command, which gets them in its `**given`: None or False where absent."""

    def decorate(command: Command) -> Command:
        *own, _given = signature(command).parameters.values()
        for name, hint in options.items():
            absent = False if get_args(hint)[0] is bool else None
            own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=absent, annotation=hint))
        vars(command)["__signature__"] = Signature(own)  # which is what Typer reads
        return command

    return decorate


@contextlib.contextmanager
def working(joining: bool = False) -> Iterator[None]:
    """Keeps standard output for results, whatever a user's model prints.

    With `joining`, the processes that torchrun started end alike, and only the first prints.
    """
    place = torchrun_place() if joining else None
    if place and place.rank:
        sys.stdout = sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    try:
        with (
            _interruptible(),
            contextlib.redirect_stdout(sys.stderr),
            contextlib.ExitStack() as job,
        ):
            if place:
                from cuecheck.engine.launch import leave_together, under_torchrun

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

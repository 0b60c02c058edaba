"""The options that `audit` and `mitigate` share."""

from pathlib import Path
from typing import Annotated

import typer

from cuecheck.cli.shared import option

Model = Annotated[
    str,
    typer.Argument(
        help="timm:NAME, torchvision:NAME, hf:NAME, clip:NAME, builtin:NAME, FILE.py:FUNCTION, "
        "FILE.onnx, FILE.pt2 or a folder"
    ),
]
Probes = Annotated[
    list[str] | None,
    option(
        "Probes",
        "Repeatable; also default or all. Default: the quick ones that can run.",
        metavar="NAME",
    ),
]
Settings = Annotated[
    list[str] | None,
    option("Probes", "Repeatable. See: cuecheck list", "--set", metavar="OWNER.NAME=VALUE"),
]
Allow = Annotated[
    list[str] | None,
    option("Probes", "Repeatable. A legitimate cue: measured, never flagged.", metavar="CUE"),
]
Thorough = Annotated[bool, option("Probes", "Never stop early above 64 px.", "--thorough")]
Config = Annotated[Path | None, option("Probes", "These options in a TOML file.")]
Weights = Annotated[Path | None, option("Model", "A checkpoint or safetensors file.")]
Size = Annotated[str | None, option("Model", "224, or HEIGHTxWIDTH.")]
Crop = Annotated[float | None, option("Model", "Central share kept; 1 is everything.")]
Resize = Annotated[
    str | None, option("Model", "Scale to this short side or HxW, then crop.", metavar="PIXELS")
]
Interpolation = Annotated[str | None, option("Model", "nearest, bilinear, bicubic or lanczos.")]
Channels = Annotated[str | None, option("Model", "What the network takes: rgb, bgr or grey.")]
Mean = Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")]
Std = Annotated[str | None, option("Model", "For pixels in 0-1.", metavar="R,G,B")]
Classes = Annotated[Path | None, option("Model", "Class names in output order.")]
ModelArgs = Annotated[
    list[str] | None, option("Model", "Repeatable. For its constructor.", metavar="NAME=VALUE")
]
Ema = Annotated[bool, option("Model", "Use the checkpoint's EMA weights.", "--ema")]
KeepOrder = Annotated[
    bool, option("Model", "Go on, though its answers fit another class order.", "--keep-order")
]
Trust = Annotated[bool, option("Model", "Allow a file that can run code.", "--trust")]
Columns = Annotated[
    list[str] | None,
    option("Data", "Repeatable. As in label=breed or unit=patient.", metavar="ROLE=NAME"),
]
MaskValues = Annotated[
    str | None, option("Data", "The values that mark the object, as in 1,3.", metavar="LIST")
]
Root = Annotated[Path | None, option("Data", "Where a manifest's paths start. Default: beside it.")]
ValueRange = Annotated[
    str | None, option("Data", "Of 12-bit or float images, as in 0,4095.", metavar="BLACK,WHITE")
]
MaxPixels = Annotated[int | None, option("Data", "In one image. Default: 178956970.", metavar="N")]
Loader = Annotated[
    str | None, option("Data", "Your own decoder, from path to image.", metavar="FILE.py:FUNCTION")
]
SkipUnreadable = Annotated[
    bool, option("Data", "Leave out and list unreadable images.", "--skip-unreadable")
]
Precision = Annotated[str | None, option("Running", "fp32, bf16 or fp16. Default: mixed on a GPU.")]
BatchSize = Annotated[
    int | None,
    option("Running", "Images scored at once; training has train.batch_size. Default: by device."),
]
Processes = Annotated[
    int | None, option("Running", "To share the work: one a GPU. Default: 1.", metavar="N")
]
NoImages = Annotated[bool, option("Results", "Show and save none of your images.", "--no-images")]

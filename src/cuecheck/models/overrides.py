"""The preprocessing that a user states, laid over what a model carries."""

from dataclasses import replace
from numbers import Integral

from cuecheck.core.errors import InputError
from cuecheck.core.spec import ColourLike, InputSpec, SizeLike, check_crop, parse_colour, parse_size

_SPELLINGS = {"gray": "grey", "grayscale": "grey", "greyscale": "grey"}


def override(
    spec: InputSpec,
    size: SizeLike | None = None,
    mean: ColourLike | None = None,
    std: ColourLike | None = None,
    crop: float | None = None,
    resize: int | None = None,
    interpolation: str | None = None,
    channels: str | None = None,
) -> InputSpec:
    channels = spec.channels if channels is None else str(channels).lower()
    shape = spec.size if size is None else parse_size(size)
    spec = replace(
        spec,
        size=shape,
        resize=spec.resize if shape == spec.size else None,  # `crop` then keeps the proportion
        mean=spec.mean if mean is None else parse_colour(mean, "--mean"),
        std=spec.std if std is None else parse_colour(std, "--std"),
        interpolation=spec.interpolation if interpolation is None else str(interpolation).lower(),
        channels=_SPELLINGS.get(channels, channels),
    )
    if crop is not None and resize is not None:
        raise InputError("--crop and --resize both say how much of an image is kept. Give one.")
    if crop is not None:
        check_crop(float(crop))
        return spec.cropping(float(crop), squash=crop == 1)
    return spec if resize is None else _resizing(spec, resize)


def _resizing(spec: InputSpec, side: object) -> InputSpec:
    if not isinstance(side, Integral) or isinstance(side, bool):
        raise InputError(f"--resize {side} is not a number of pixels. Write one, as in 256.")
    spec = replace(spec, size=spec.size or (int(side), int(side)))
    if not min(spec.shape) <= int(side) <= 10 * min(spec.shape):
        raise InputError(
            f"--resize {side} does not suit an input of {spec.shape[0]}x{spec.shape[1]}, which is "
            f"cut from its centre. Use {min(spec.shape)} or a little more, or another --size."
        )
    return spec.scaling_to(int(side))

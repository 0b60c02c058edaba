"""Which corruptions there are."""

from collections.abc import Callable, Mapping

from torch import Tensor

from cuecheck.interventions.corruptions import blur, digital, frost, noise, spatter, weather

# Each takes images, a `Canvas` and one severity's constants, and returns a tensor of its own.
EDITS: Mapping[str, Callable[..., Tensor]] = {
    "gaussian_noise": noise.gaussian,
    "shot_noise": noise.shot,
    "impulse_noise": noise.impulse,
    "defocus_blur": blur.defocus,
    "glass_blur": blur.glass,
    "motion_blur": blur.motion,
    "zoom_blur": blur.zoom,
    "snow": weather.snow,
    "frost": frost.frost,
    "fog": weather.fog,
    "brightness": digital.brightness,
    "contrast": digital.contrast,
    "elastic_transform": digital.elastic,
    "pixelate": digital.pixelate,
    "jpeg_compression": digital.jpeg,
    "speckle_noise": noise.speckle,
    "gaussian_blur": blur.gaussian,
    "spatter": spatter.spatter,
    "saturate": digital.saturate,
}

# Top-1 error on ImageNet-C, as a mean over severities.
ALEXNET_ERROR: Mapping[str, float] = {
    "gaussian_noise": 0.8864,
    "shot_noise": 0.8945,
    "impulse_noise": 0.9226,
    "defocus_blur": 0.8199,
    "glass_blur": 0.8263,
    "motion_blur": 0.7859,
    "zoom_blur": 0.7984,
    "snow": 0.8668,
    "frost": 0.8266,
    "fog": 0.8193,
    "brightness": 0.5646,
    "contrast": 0.8532,
    "elastic_transform": 0.6461,
    "pixelate": 0.7178,
    "jpeg_compression": 0.6065,
}

BENCHMARK: tuple[str, ...] = tuple(ALEXNET_ERROR)
VALIDATION: tuple[str, ...] = tuple(name for name in EDITS if name not in BENCHMARK)

STAND_INS: Mapping[str, str] = {
    "frost": "Frost is a synthetic stand-in: drawn ice crystals replace the benchmark's "
    "photographs, so its error can differ from published figures.",
}

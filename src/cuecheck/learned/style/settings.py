"""The settings that every user of style transfer shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.style.transfer import Drape, FourierSwap, Transfer
from cuecheck.learned.style import adain, gatys
from cuecheck.learned.style.encoder import DEFAULT_ENCODER, is_vgg_file, load_encoder
from cuecheck.learned.style.styles import check_sizes, styles_from
from cuecheck.runtime.run import Run

Method = Literal["drape", "fourier", "adain", "gatys"]
Pending = Callable[[], Transfer]  # the first call may train a decoder

_DECODER_STEPS, _EVALUATIONS = 800, 60
_USED_BY = {
    "grain": ("drape",),
    "encoder": ("adain", "gatys"),
    "steps": ("adain", "gatys"),
    "decoder": ("adain",),
}


@dataclass(frozen=True)
class StyleSettings:
    method: Annotated[
        Method, Field(description="drape and fourier need no weights. adain and gatys are slow.")
    ] = "drape"
    strength: Annotated[float, Field(gt=0, le=1, description="How far towards the style.")] = 1.0
    grain: Annotated[
        float | None,
        Field(
            gt=0,
            le=0.5,
            description="For drape: the coarsest texture to erase, as a share of the side. "
            "Default: 4 pixels, or 1/45 if that is more.",
        ),
    ] = field(default=None, kw_only=True)
    encoder: Annotated[
        str | None,
        Field(description=f"A MODEL, or AdaIN's VGG-19 file. Default: {DEFAULT_ENCODER}."),
    ] = None
    decoder: Annotated[
        Path | None, Field(description="AdaIN's weights. Default: trained once, and cached.")
    ] = None
    steps: Annotated[
        int | None,
        Field(
            ge=1,
            description=f"Of the decoder's training ({_DECODER_STEPS}), or for each image with "
            f"gatys ({_EVALUATIONS}).",
        ),
    ] = None

    def transfer(self, owner: str, data: ImageSet, spec: InputSpec, run: Run) -> Pending:
        """Checks everything now, and leaves training for later. `owner` prefixes the settings."""
        for name, methods in _USED_BY.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise InputError(
                    f"{owner}.{name} has no effect on the method '{self.method}'. Leave it out, or "
                    f"add --set {owner}.method={methods[0]}."
                )
        if self.decoder and self.steps:
            raise InputError(f"{owner}.decoder is trained already. Leave out {owner}.steps.")
        check_sizes(data)
        if self.method == "drape":
            return lambda: Drape(self.strength, self.grain)
        if self.method == "fourier":
            return lambda: FourierSwap(self.strength)
        name = self.encoder or DEFAULT_ENCODER
        stride = adain.PAPER_STRIDE if is_vgg_file(name) else adain.STRIDE
        try:
            encoder = load_encoder(name, gatys.STRIDE if self.method == "gatys" else stride)
        except InputError as error:
            raise InputError(
                f"{owner}.encoder cannot be used. {error} {owner}.method=drape needs no encoder."
            ) from error
        if self.method == "gatys":
            steps = self.steps or _EVALUATIONS
            return lambda: gatys.Gatys(encoder.to(run.device), steps, self.strength)
        given = self.decoder and adain.read_decoder(Path(self.decoder), encoder)

        @cache
        def ready() -> Transfer:
            encoder.to(run.device)
            styles = styles_from(None, spec.shape, "decoder", {}, run)
            steps = self.steps or _DECODER_STEPS
            decoder = given or adain.trained_decoder(encoder, data, spec, styles, steps, run)
            return adain.Adain(encoder, decoder.to(run.device), self.strength, not given)

        return ready


@dataclass(frozen=True)
class OutsideStyles(StyleSettings):
    """For styles that say nothing of any class."""

    styles: Annotated[
        Path | None, Field(description="A folder of paintings or textures. Default: drawn ones.")
    ] = None

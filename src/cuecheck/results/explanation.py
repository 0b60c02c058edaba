"""The schema of `explanation.json`. docs/formats.md describes it for users."""

from typing import Literal

from pydantic import BaseModel, Field

from cuecheck.core.spec import InputSpec

EXPLANATION_VERSION = 1


class Scored(BaseModel):
    """One of the model's classes, with its probability for an image."""

    name: str
    output: int
    probability: float


class ShortcutUse(BaseModel):
    """What an audit found of one shortcut in one image. None means that it could not be told."""

    key: str = Field(description="The shortcut's name in the audit's images.csv.")
    verdict: Literal["relies", "offered"]
    sentence: str
    has: bool | None = Field(description="Whether the image seems to have the cue.")
    turns_on: bool | None = Field(description="Whether editing the cue changed the answer.")


class ExplainedImage(BaseModel):
    path: str = Field(description="As it was given, or `image N` for one that is no file.")
    answers: list[Scored] = Field(description="The likeliest classes. The first is the answer.")
    explained: Scored = Field(description="The class that the heat map is for.")
    peak: tuple[float, float] | None = Field(
        description="The hottest point, across and down, as shares of the model's input. "
        "None if no part of the image speaks for the class."
    )
    file: str = Field(pattern=r"^[\w-]+\.png$", description="The heat map's picture.")
    label: str | None = Field(default=None, description="Its class in the audit.")
    shortcuts: list[ShortcutUse] | None = Field(
        default=None, description="None unless the audit included this image."
    )


class ExplanationRecord(BaseModel):
    schema_version: int = EXPLANATION_VERSION
    model: str
    preprocessing: InputSpec
    method: str
    audit: str | None = Field(description="The source of the audit's images, if one was given.")
    fingerprint: str = Field(description="Of the model, the images and the class asked about.")
    notes: list[str]
    images: list[ExplainedImage]

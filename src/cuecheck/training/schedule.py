"""The budget and optimiser that every remedy shares: the `train.*` settings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn

from cuecheck.plugins import Plugin

LAYERS = {"all": "all layers", "last-stage": "the last stage", "head": "the head"}

_WARM_UP = 0.3  # of one cycle


@dataclass(frozen=True)
class Schedule:
    """A training budget in optimiser steps, with the optimiser and its learning rate."""

    steps: int = 500
    batch_size: int = 64
    learning_rate: float = 5e-3
    weight_decay: float = 0.01
    optimiser: Literal["adamw", "sgd"] = "adamw"
    shape: Literal["one-cycle", "cosine", "constant"] = "one-cycle"
    layers: Literal["all", "last-stage", "head"] = "all"
    select: Literal["last", "accuracy", "worst-group"] = "last"
    copies: int = 4
    balance: Literal["classes"] | None = None
    norms: Literal["trained", "frozen"] | None = None

    @property
    def frozen_norms(self) -> bool:
        return self.norms == "frozen" if self.norms else self.layers == "last-stage"

    def optimising(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        if self.optimiser == "sgd":
            return torch.optim.SGD(parameters, momentum=0.9, weight_decay=self.weight_decay)
        # In fine-tuning, the update is much of a step.
        fused = self.layers == "head" or self.frozen_norms or None
        return torch.optim.AdamW(parameters, weight_decay=self.weight_decay, fused=fused)

    def set_learning_rate(self, optimiser: torch.optim.Optimizer, step: int) -> None:
        """Set the rate from the step alone, so that a resumed run needs no scheduler's state."""
        (group,), peak = optimiser.param_groups, self.learning_rate
        if self.shape != "one-cycle":
            group["lr"] = peak * (_falling(step / self.steps) if self.shape == "cosine" else 1)
            return
        top = max(_WARM_UP * self.steps - 1, 1e-9)
        if step <= top:
            height, floor = 1 - _falling(step / top), peak / 25
        else:
            height, floor = _falling((step - top) / (self.steps - 1 - top)), peak / 25e4
        group["lr"] = floor + (peak - floor) * height
        if "betas" in group:
            group["betas"] = 0.95 - 0.1 * height, group["betas"][1]


def _falling(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class AdamSchedule:
    """Adam for a network other than the classifier. Its rate falls tenfold after `cut` steps."""

    learning_rate: float
    cut: int
    momentum: float = 0.9

    def optimising(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, betas=(self.momentum, 0.999), fused=True)

    def set_learning_rate(self, optimiser: torch.optim.Optimizer, step: int) -> None:
        optimiser.param_groups[0]["lr"] = self.learning_rate / (1 if step < self.cut else 10)


@dataclass(frozen=True)
class TrainSettings:
    """The budget that the control and every remedy share."""

    epochs: Annotated[
        float | None, Field(gt=0, description="Passes over the images. Default: 10, or 300 steps.")
    ] = None
    steps: Annotated[
        int | None, Field(ge=1, description="Optimiser steps, in place of epochs.")
    ] = None
    seeds: Annotated[
        int, Field(ge=1, le=100, description="Runs of each. Above 1, intervals cover training too.")
    ] = 1
    layers: Annotated[
        Literal["all", "last-stage", "head"] | None,
        Field(description="What is trained. Default: the head of a trained model above 64 px."),
    ] = None
    norms: Annotated[
        Literal["trained", "frozen"] | None,
        Field(
            description="Frozen batch norms keep their statistics, and dropout is then off. "
            "Default: frozen with layers=last-stage."
        ),
    ] = None
    head: Annotated[
        Literal["keep", "new"] | None,
        Field(description="Default: new if the data's classes are not the model's."),
    ] = None
    batch_size: Annotated[int, Field(ge=2, description="Images a step.")] = 64
    learning_rate: Annotated[
        float | None, Field(gt=0, description="The peak. Default: by what is trained.")
    ] = None
    weight_decay: Annotated[
        float | None, Field(ge=0, description="Default: 0.01 for adamw, and 0.0001 for sgd.")
    ] = None
    optimiser: Annotated[Literal["adamw", "sgd"], Field(description="sgd has momentum 0.9.")] = (
        "adamw"
    )
    schedule: Annotated[
        Literal["one-cycle", "cosine", "constant"], Field(description="Of the learning rate.")
    ] = "one-cycle"
    select: Annotated[
        Literal["last", "accuracy", "worst-group"],
        Field(description="Keep the last step, or the best of ten checks on validation images."),
    ] = "last"
    copies: Annotated[
        int,
        Field(
            ge=1, le=100, description="Of each image: stylised, or with layers=head under any edit."
        ),
    ] = 4
    balance: Annotated[
        Literal["classes", "images"] | None,
        Field(
            description="What is drawn equally often. Default: classes if one has at least 3 times "
            "the images of another."
        ),
    ] = None


TRAIN = Plugin("train", 1, TrainSettings)

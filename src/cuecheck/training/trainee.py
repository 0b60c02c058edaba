"""A classifier taken apart for training, and put together again."""

import copy

import torch
from torch import nn

from cuecheck.data.imageset import ImageSet
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run
from cuecheck.training.feeds import FeatureFeed, Feed, PixelFeed
from cuecheck.training.objective import Objective, Student
from cuecheck.training.schedule import Schedule


class Trainee:
    """The student, and the way back from it to a classifier."""

    def __init__(
        self, model: Classifier, objective: Objective, schedule: Schedule, run: Run
    ) -> None:
        self.objective, self.schedule, self.run = objective, schedule, run
        self.path = heads.find_head(model)
        self.frozen = schedule.layers == "head"
        body: nn.Module
        if self.frozen:
            assert self.path, "a head is checked for before training"
            self.model, body = model, nn.Identity()
        else:
            self.model = model.variant(module=copy.deepcopy(model.module).float())
            body = heads.body_of(self.model, self.path) if self.path else self.model
        head = (
            heads.linear_form(model.module.get_submodule(self.path)) if self.path else nn.Identity()
        )
        if not any(weight.requires_grad for weight in model.parameters()):
            body.requires_grad_(True)  # frozen whole for inference; a part stays frozen
        self.student = Student(body, head.float().requires_grad_(True))
        objective.start(self.student)
        self.parts = nn.ModuleList([self.student, objective]).to(run.device)

    def feed(self, data: ImageSet, edited: bool) -> Feed:
        if self.frozen and self.path:
            edits = self.objective.edits if edited else ()
            body = heads.body_of(self.model, self.path)
            return FeatureFeed(data, body, self.run, edits, self.schedule.copies)
        layout = torch.channels_last
        try:  # a model that calls `view` may refuse the faster layout
            _lay_out(self.parts, layout)
            with torch.no_grad():
                images = self.model.fixed_input().to(self.run.device, memory_format=layout)
                self.student.eval()(images)
        except RuntimeError:
            _lay_out(self.parts, layout := torch.contiguous_format)
        return PixelFeed(data, self.model.spec, self.run, layout)

    def finished(self) -> Classifier:
        self.parts.cpu().eval().zero_grad()
        _lay_out(self.parts, torch.contiguous_format)
        if self.path is None:
            return self.model.eval()
        head = self.objective.final_head(self.student.head)
        model = heads.with_head(self.model, self.path, head)
        if self.frozen:  # so that no later change to either reaches the other
            model = model.variant(module=copy.deepcopy(model.module).cpu().float())
        return model.eval()


def habits(model: Classifier) -> list[object]:
    """What shows only in training: dropout, momentum, and which weights are frozen."""
    module = copy.deepcopy(model.module)
    settings = [
        (name, value)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str) and name != "training"
    ]
    frozen = [not weight.requires_grad for weight in module.parameters()]
    training = model.variant(module=module)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        training.cpu().train()
        return [settings, frozen, training(training.fixed_input()).numpy()]


def _lay_out(module: nn.Module, layout: torch.memory_format) -> None:
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=layout)

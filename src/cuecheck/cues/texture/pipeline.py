"""The model that edge deformation saves: edges, then the generator, then the classifier."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from cuecheck.cues.texture.edge_generator import EdgeExtractor, Generator
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit
from cuecheck.models.classifier import Classifier
from cuecheck.models.preprocessing import network_input
from cuecheck.training.feeds import Feed


class Repainter(nn.Module):
    """Draws each image again from its undeformed edges and blurred colours."""

    def __init__(self, extractor: EdgeExtractor, generator: Generator) -> None:
        super().__init__()
        self.extractor, self.generator = extractor, generator

    def forward(self, images: Tensor) -> Tensor:
        given = self.extractor(images)
        drawn: Tensor = self.generator(given.edges, given.texture)
        return drawn


class Pipeline(nn.Module):
    """Takes pixels less the mean, and normalises the repainted image as the network expects."""

    def __init__(self, repainter: Repainter, model: Classifier) -> None:
        super().__init__()
        self.repainter, self.network = repainter, model.module
        self.planes, self.spec = model.network_input(model.fixed_input()).shape[1], model.spec

    def forward(self, images: Tensor) -> object:
        pixels = images + images.new_tensor(self.spec.mean)[:, None, None]
        inputs = network_input(self.repainter(pixels), self.spec, self.planes)
        # A network that calls `view` may refuse the generator's layout.
        return self.network(inputs.contiguous())


def behind(repainter: Repainter, model: Classifier) -> Classifier:
    """A classifier that runs `model` on repainted images. No library names it."""
    # The mean stays, since images are padded with it and probes fill and filter around it.
    spec = replace(model.spec, std=(1.0,) * 3, channels="rgb")
    whole = model.variant(module=Pipeline(repainter.requires_grad_(False), model), spec=spec)
    whole.recipe = None
    return whole.eval()


class RepaintedFeed(Feed):
    """Gives another feed's images as the finished pipeline would show them to its classifier."""

    def __init__(self, feed: Feed, repainter: Repainter) -> None:
        super().__init__(feed.data, feed.spec, feed.run)
        self._feed, self._repainter = feed, repainter

    def encoded(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self._feed.encoded(self._repainter(images))

    def inputs(self, rows: Index, edits: Sequence[Edit | None], which: Index, seed: int) -> Tensor:
        return self.encoded(self.pixels(rows).images)

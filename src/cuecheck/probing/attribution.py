"""Where a model looks: gradients or activations where it has them, occlusion otherwise."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import ancestors
from cuecheck.plugins import Need
from cuecheck.results.record import Cost

_BLENDS = (0.6, 0.9)  # how far from a baseline towards the image each gradient is taken
_FADES = (1.0, 0.5, 0.25, 0.1)  # of an image's contrast, starting with the image itself
_COARSEST = 4  # cells along a side, below which a feature map locates nothing
_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches
_AT_ONCE = 8  # images whose graph is held


class Attribution(Protocol):
    """A method that says how much each pixel speaks for a class."""

    name: ClassVar[str]

    @property
    def cost(self) -> Cost:
        """The passes that one image takes."""

    def __call__(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Heat [N, H, W] on the CPU, for images [N, 3, H, W] and one output index for each."""


def attribution_for(model: Classifier, run: Run, baselines: Tensor | None = None) -> Attribution:
    """Choose the method that suits the model.

    With `baselines`, which are images of other classes, gradients give heat for single pixels.
    Without them the heat is coarse, but smooth enough to show to a person. Choosing then sends
    two images through the model.
    """
    if Need.GRADIENTS in model.offers:
        if baselines is not None:
            return IntegratedGradients(run, baselines)
        if layers := _traced(model, run, model.fixed_input()[:2])[1]:
            return GradCam(run) if layers[0].ndim == 4 else TokenGradients(run)
    return Occlusion(run, baselines)


def margins(logits: Tensor, targets: Tensor | int) -> Tensor:
    """Each row's log-odds of its target, which unlike a probability never saturate."""
    outputs = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    own = outputs == torch.as_tensor(targets, device=logits.device).reshape(-1, 1)
    return logits[own] - logits[~own].view(len(logits), -1).float().logsumexp(1)


def _centred(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's logit of its target, less what all logits share, which a softmax ignores.

    Unlike log-odds, it does not move with the evidence for a close rival.
    """
    return logits[torch.arange(len(logits)), targets] - logits.mean(1)


@dataclass(frozen=True)
class IntegratedGradients:
    """Integrated gradients (Sundararajan et al., 2017) of the log-odds, in two steps.

    Each step starts from the next of `baselines`, as in expected gradients.
    """

    name: ClassVar[str] = "integrated gradients"
    cost: ClassVar[Cost] = Cost(forward_images=len(_BLENDS), backward_images=len(_BLENDS))
    run: Run
    baselines: Tensor

    def __call__(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        heat = torch.zeros_like(images[:, 0])
        for turn, blend in enumerate(_BLENDS):
            turns = len(_BLENDS) * torch.arange(len(images)) + turn
            start = self.baselines[turns % len(self.baselines)]
            _, slopes = self.run.gradient(
                model, start.lerp(images, blend), lambda z, rows: margins(z, targets[rows])
            )
            heat += (slopes.cpu() * (images - start)).sum(1)
        return heat


@dataclass(frozen=True)
class Occlusion:
    """What a class loses when a window is covered (Zeiler and Fergus, 2014). It needs no gradients.

    The window takes `steps` places along each side, and each overlaps the last by half. It is
    filled from `baselines` and the loss is in log-odds, as for `IntegratedGradients`. Without them
    it gets the image's mean colour, and the loss is in the class's logit, as for `GradCam`.
    """

    name: ClassVar[str] = "occlusion"
    run: Run
    baselines: Tensor | None = None
    steps: int = 5

    @property
    def cost(self) -> Cost:
        return Cost(forward_images=self.steps**2 + 1)

    def __call__(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        cells = self.steps + 1
        spans = [
            [slice(i * n // cells, (i + 2) * n // cells) for i in range(self.steps)]
            for n in images.shape[2:]
        ]
        score = _centred if self.baselines is None else margins
        if self.baselines is None:
            covers = images.mean((2, 3), keepdim=True).expand_as(images)
        else:
            covers = self.baselines[torch.arange(len(images)) % len(self.baselines)]
        before = score(self.run.logits(model, images), targets).cpu()
        heat, visits = torch.zeros_like(images[:, 0]), torch.zeros(images.shape[2:])
        for rows, columns in itertools.product(*spans):
            hidden = images.clone()
            hidden[..., rows, columns] = covers[..., rows, columns]
            lost = before - score(self.run.logits(model, hidden), targets).cpu()
            heat[:, rows, columns] += lost[:, None, None]
            visits[rows, columns] += 1
        return heat / visits


@dataclass(frozen=True)
class GradCam:
    """Grad-CAM (Selvaraju et al., 2017): a CNN's last feature map, weighted by its gradient.

    Each cell is weighted by its own gradient, as in HiResCAM (Draelos and Carin, 2020). After
    global average pooling that is Grad-CAM itself, and under any other head it stays faithful.
    """

    name: ClassVar[str] = "Grad-CAM"
    cost: ClassVar[Cost] = Cost(forward_images=1, backward_images=1)
    run: Run

    def __call__(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        heat = []
        for part, wanted in zip(images.split(_AT_ONCE), targets.split(_AT_ONCE), strict=True):
            (values,), (slopes,) = _with_gradients(model, self.run, part, wanted)
            heat.append(_spread(values * slopes, part))
        return torch.cat(heat)


@dataclass(frozen=True)
class TokenGradients:
    """Grad-CAM's counterpart for transformers, on which it often misses a plain patch.

    Evidence moves into the class token block by block, so the later half of the residual stream
    is summed, each token by how it differs from the image's mean token. Attention saturates on
    the strongest cue, so gradients are averaged over faded copies, as in integrated gradients.
    """

    name: ClassVar[str] = "token gradients"
    cost: ClassVar[Cost] = Cost(forward_images=len(_FADES), backward_images=len(_FADES))
    run: Run

    def __call__(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        heat = []
        for part, wanted in zip(images.split(_AT_ONCE), targets.split(_AT_ONCE), strict=True):
            plain, total = part.mean((2, 3), keepdim=True), torch.zeros_like(part[:, 0]).cpu()
            tokens: list[Tensor] = []
            for fade in _FADES:
                values, slopes = _with_gradients(model, self.run, plain.lerp(part, fade), wanted)
                tokens = tokens or [x - x.mean((2, 3), keepdim=True) for x in values]
                for layer, slope in zip(tokens, slopes, strict=True):
                    total += _spread(layer * slope, part)
            heat.append(total / len(_FADES))
        return torch.cat(heat)


def _spread(products: Tensor, images: Tensor) -> Tensor:
    """Sums [N, C, h, w] over its channels, and enlarges it to the images' [N, H, W]."""
    cells = products.sum(1, keepdim=True).cpu()
    return functional.interpolate(cells, images.shape[2:], mode="bilinear")[:, 0]


@torch.enable_grad()
def _with_gradients(
    model: Classifier, run: Run, images: Tensor, targets: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The activations that `_traced` picks and the target's gradients in them, as grids."""
    logits, layers = _traced(model, run, images)
    score = _centred(logits, targets).sum()
    values, slopes = (
        [_as_grid(tensor.detach(), images).float() for tensor in tensors]
        for tensors in (layers, torch.autograd.grad(score, layers))
    )
    return values, slopes


@torch.enable_grad()
def _traced(model: Classifier, run: Run, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The logits, and either the last feature map or the later half of the tokens after it.

    There is neither in an MLP, in an ensemble, or in TorchScript, which hides its layers.
    """
    images = images.detach().to(run.device).requires_grad_()
    with _Activations(run.prepare(model).model) as seen:
        logits = run.traced_logits(model, images)
    stream: list[Tensor] = []
    for layer in reversed(seen.grids(images)):
        # Only what all the evidence passes through: no attention weights, and no side branch.
        around = ancestors(logits.grad_fn, stop=layer.grad_fn)
        if any(getattr(node, "variable", None) is images for node in around):
            continue
        if layer.ndim == 4:
            if stream:
                break
            return logits, [layer]
        stream.append(layer)
    # Two more, since patches no longer count once the class token has last attended to them.
    return logits, stream[: len(stream) // 2 + 2]


class _Activations:
    """Hooks that keep every tensor that enters or leaves a layer, whatever the architecture."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [x for x in module.modules() if not isinstance(x, torch.jit.ScriptModule)]
        self._seen: dict[int, Tensor] = {}

    def __enter__(self) -> Self:
        self._hooks = [layer.register_forward_pre_hook(self._keep) for layer in self._layers]
        self._hooks += [layer.register_forward_hook(self._keep) for layer in self._layers]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _keep(self, _: nn.Module, inputs: tuple[object, ...], output: object = None) -> None:
        for tensor in (*inputs, output):
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                self._seen.setdefault(id(tensor), tensor)

    def grids(self, images: Tensor) -> list[Tensor]:
        """The tensors that hold features for a grid of places, in the order they were made."""
        found, places = [], math.inf
        for tensor in self._seen.values():
            channels, height, width = _as_grid(tensor.detach(), images).shape[1:]
            # Tokens never multiply, so more of them are the channels of a flattened map.
            plausible = tensor.ndim == 4 or height * width <= places
            if plausible and channels > 3 and min(height, width) >= _COARSEST:
                found.append(tensor)
                places = height * width if tensor.ndim == 4 else places
        return found


def _as_grid(features: Tensor, images: Tensor) -> Tensor:
    """[N, C, h, w] from a feature map in either layout, or from tokens. It is empty otherwise."""
    count, aspect = len(images), images.shape[2] / images.shape[3]
    if features.ndim == 3 and len(features) != count:
        features = features.transpose(0, 1)  # sequence first, as in nn.Transformer
    if features.ndim == 4 and len(features) == count:
        layouts = features, features.permute(0, 3, 1, 2)
        return min(layouts, key=lambda x: abs(math.log(x.shape[2] / x.shape[3] / aspect)))
    if features.ndim == 3 and len(features) == count:
        tokens = features.shape[1]
        height = max(math.floor(math.sqrt(tokens * aspect) + 1e-6), 1)
        width = round(height / aspect)
        if 0 <= (extra := tokens - height * width) <= _MOST_EXTRA_TOKENS:
            return features[:, extra:].mT.reshape(count, -1, height, width)
    return features.new_empty(count, 0, 0, 0)

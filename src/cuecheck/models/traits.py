"""What running a module on a few pictures reveals, and the faults that it shows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cuecheck.core.errors import InputError, brief
from cuecheck.core.need import Need

Scorer = Callable[[Tensor], Tensor]  # pixels to [N, outputs], as the module gives them


@dataclass(frozen=True)
class Traits:
    outputs: int
    probabilities: bool
    offers: frozenset[Need]


def traits_of(scorer: Scorer, images: Tensor, source: str, sealed: bool) -> Traits:
    """A `sealed` module cannot be put in eval mode, so it is checked for being there."""
    scores = _steady_scores(scorer, images, source, sealed)
    offers = frozenset({Need.GRADIENTS} if _has_gradients(scorer, images[:2]) else ())
    return Traits(max(scores.shape[1], 2), _are_probabilities(scorer, scores, images), offers)


def _steady_scores(scorer: Scorer, images: Tensor, source: str, sealed: bool) -> Tensor:
    try:
        with torch.no_grad():
            scores, again = scorer(images), scorer(images)
            apart = scorer(images[:2]) if sealed else scores[:2]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} fails on RGB images of {images.shape[2]}x{images.shape[3]} "
            f"({brief(error)}). Give its input size with --size; a model for grey images "
            "needs a wrapper that takes three channels."
        ) from error
    if not scores.isfinite().all():
        raise InputError(
            f"{source} gives NaN or infinite scores. Check its weights, --mean and --std."
        )
    if (scores - again).abs().max() > 1e-2 * scores.abs().max():
        raise InputError(
            f"{source} gives other scores each time for the same images, even in eval "
            "mode. Switch its randomness off; F.dropout needs training=self.training."
        )
    if (scores[:2] - apart).abs().max() > 0.1 * (scores.max() - scores.min()) + 1e-4:
        raise InputError(
            f"{source} scores an image differently in another batch, as in train mode. "
            "Call eval() on the network before you wrap or export it."
        )
    return scores


def _are_probabilities(scorer: Scorer, scores: Tensor, images: Tensor) -> bool:
    if not ((scores >= 0) & (scores <= 1)).all():
        return False
    if scores.shape[1] > 1:
        return bool(((scores.sum(1) - 1).abs() < 1e-2).all())
    # One logit may fall in [0, 1] by chance; only a sigmoid stays there on wild input.
    with torch.no_grad():
        wild = scorer(torch.cat([images * 100, images * -100, (images - 0.5) * 100]))
    return not ((wild < 0) | (wild > 1)).any()


def _has_gradients(scorer: Scorer, images: Tensor) -> bool:
    images = images.clone().requires_grad_()
    try:
        with torch.enable_grad():
            # Uneven weights, since one output may be constant, as is a softmax's sum.
            scores = scorer(images)
            weights = torch.arange(scores.shape[1], device=scores.device).cos()
            (gradient,) = torch.autograd.grad((scores * weights).sum(), images)
    except Exception:  # whatever stops a backward pass, the model can still be audited
        return False
    return bool(gradient.isfinite().all() and gradient.any())

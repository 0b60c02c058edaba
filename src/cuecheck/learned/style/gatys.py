"""Style transfer by optimising the pixels (Gatys et al., 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.learned.style.encoder import Encoder, resized, working_shape

STRIDE = 16
_STYLE_WEIGHT = 8.0  # of all layers together, against the content, at full strength


def gram(features: Tensor) -> Tensor:
    flat = features.flatten(2)
    return flat @ flat.mT / flat.shape[2]


@dataclass(frozen=True)
class Gatys:
    """Each style term is divided by its first value, so that any encoder's scale will do."""

    encoder: Encoder
    evaluations: int
    strength: float = 1.0

    def fingerprint(self) -> str:
        return fingerprint("gatys", self.encoder.identity, self.evaluations, self.strength)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        shape = working_shape(content.shape[2:])
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(resized(content, shape).clone(), resized(style, shape).clone(), strict=True)
            drawn = [self._optimised(own[None], lent[None]) for own, lent in pairs]
        return resized(torch.cat(drawn), content.shape[2:])

    def _optimised(self, content: Tensor, style: Tensor) -> Tensor:
        with torch.no_grad():
            own, wanted = self.encoder(content), [gram(f) for f in self.encoder(style)]
        first = [functional.mse_loss(gram(f), g) + 1e-12 for f, g in zip(own, wanted, strict=True)]
        held = max(len(own) - 2, 0)
        size = own[held].square().mean() + 1e-12
        image = content.contiguous().clone().requires_grad_()
        optimiser = torch.optim.LBFGS(
            [image],
            max_iter=self.evaluations,
            max_eval=self.evaluations,
            history_size=10,
            tolerance_grad=0,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            maps = self.encoder(image)
            styles = torch.stack(
                [
                    functional.mse_loss(gram(features), target) / start
                    for features, target, start in zip(maps, wanted, first, strict=True)
                ]
            )
            total: Tensor = functional.mse_loss(maps[held], own[held]) / size
            total = total + _STYLE_WEIGHT * self.strength * styles.mean()
            # Clipping afterwards would undo what was gained outside the range.
            total = (total + 10 * (image - image.clamp(0, 1)).square().mean()) * image.numel()
            image.grad = torch.autograd.grad(total, image)[0].contiguous()
            return total.detach()

        optimiser.step(loss)
        return image.detach().clamp(0, 1)

"""What is kept of a model's logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cuecheck.core.files import Arrays


def outcomes(
    logits: Tensor, labels: Tensor, among: Sequence[int] | None = None, carton: int | None = None
) -> Arrays:
    if among is not None:
        barred = torch.ones(logits.shape[1], dtype=torch.bool, device=logits.device)
        barred[list(among)] = False
        logits = logits.masked_fill(barred, -torch.inf)
    chances = logits.softmax(1)
    confidence, prediction = chances.max(1)
    score = chances.gather(1, labels[:, None])[:, 0]
    found = {"prediction": prediction, "confidence": confidence, "score": score}
    if logits.shape[1] == 2:  # probabilities round to 1, and ties would blur AUROC
        found["margin"] = logits[:, 1] - logits[:, 0]
    if carton is not None:
        found["carton"] = chances[:, carton]
    return {name: values.cpu().numpy() for name, values in found.items()}

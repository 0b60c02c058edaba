"""Error consistency (Geirhos, Meding and Wichmann, 2020)."""

import numpy as np
from numpy.typing import NDArray


def kappa(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float:
    """How far two models are right and wrong together, beyond what their accuracies give."""
    observed = float((first == second).mean())
    p, q = float(first.mean()), float(second.mean())
    expected = p * q + (1 - p) * (1 - q)
    return 1.0 if observed == 1 else (observed - expected) / (1 - expected)

"""Which side of a class's division the images of other classes lie on."""

from dataclasses import dataclass

import numpy as np

from cuecheck.data.splitting import Index
from cuecheck.probes.slices.mixture import Floats, principal_axes, rooted

_RIDGE = 0.01  # of the mean variance


@dataclass(frozen=True)
class Boundary:
    """A plane halfway between a slice and the rest of its class."""

    normal: Floats
    offset: float

    def inside(self, features: Floats) -> Floats:
        return np.asarray(rooted(features) @ self.normal > self.offset)


def boundaries(features: Floats, slices: Index, others: Floats) -> list[Boundary]:
    """Fisher's discriminant for each slice, with the spread of the `others` counted as noise.

    That turns it away from what tells classes apart, by which they would all seem like weak images.
    """
    own = rooted(features)
    axes = principal_axes(own - own.mean(0))
    points, found = own @ axes, []
    usual = np.cov((rooted(others) @ axes).T) if len(others) > 1 else 0
    for number in range(slices.max() + 1):
        inside = slices == number
        one, rest = points[inside].mean(0), points[~inside].mean(0)
        noise = np.atleast_2d(np.cov((points - np.where(inside[:, None], one, rest)).T) + usual)
        noise += np.eye(len(noise)) * (_RIDGE * noise.trace() / len(noise) + 1e-9)
        normal = np.linalg.solve(noise, one - rest)
        found.append(Boundary(axes @ normal, float(normal @ (one + rest) / 2)))
    return found

"""What scans are built from. Nothing here imports torch."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SIDE = 32  # in pixels, of every thumbnail and patch that a scan reads

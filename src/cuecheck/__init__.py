"""Find and measure shortcut learning in image classifiers.

The names below are the public interface. They load on first use, so that importing the
package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from cuecheck.core.errors import InputError
from cuecheck.core.version import __version__

if TYPE_CHECKING:
    from cuecheck.data.loading import load_images
    from cuecheck.models.classifier import Classifier
    from cuecheck.models.loading import load_model
    from cuecheck.workflows.audit import audit
    from cuecheck.workflows.saved import Audit, load_audit

__all__ = [
    "Audit",
    "Classifier",
    "InputError",
    "__version__",
    "audit",
    "load_audit",
    "load_images",
    "load_model",
]

_HOMES = {
    "Audit": "workflows.saved",
    "Classifier": "models.classifier",
    "audit": "workflows.audit",
    "load_audit": "workflows.saved",
    "load_images": "data.loading",
    "load_model": "models.loading",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'cuecheck' has no attribute '{name}'")
        return getattr(importlib.import_module(f"cuecheck.{_HOMES[name]}"), name)

"""Find, measure and fix shortcut learning in image classifiers.

The names below are the public interface. They load on first use, so that importing the
package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from cuecheck.core.errors import InputError
from cuecheck.core.python_terms import advising_python
from cuecheck.core.version import __version__

if TYPE_CHECKING:
    from cuecheck.data.loading import load_images
    from cuecheck.models.classifier import Classifier
    from cuecheck.models.loading import load_model
    from cuecheck.workflows.audit import audit
    from cuecheck.workflows.compare import Comparison, compare, load_comparison
    from cuecheck.workflows.explain import Explanation, explain
    from cuecheck.workflows.export import export
    from cuecheck.workflows.mitigation.mitigate import mitigate
    from cuecheck.workflows.saved import Audit, Scan, load_audit
    from cuecheck.workflows.scan import scan

__all__ = [
    "Audit",
    "Classifier",
    "Comparison",
    "Explanation",
    "InputError",
    "Scan",
    "__version__",
    "audit",
    "compare",
    "explain",
    "export",
    "load_audit",
    "load_comparison",
    "load_images",
    "load_model",
    "mitigate",
    "scan",
]

_HOMES = {
    "Audit": "workflows.saved",
    "Classifier": "models.classifier",
    "Comparison": "workflows.compare",
    "compare": "workflows.compare",
    "load_comparison": "workflows.compare",
    "Explanation": "workflows.explain",
    "explain": "workflows.explain",
    "export": "workflows.export",
    "mitigate": "workflows.mitigation.mitigate",
    "audit": "workflows.audit",
    "Scan": "workflows.saved",
    "scan": "workflows.scan",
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
        found = getattr(importlib.import_module(f"cuecheck.{_HOMES[name]}"), name)
        if not isinstance(found, type):
            found = advising_python(found)
            found.__module__ = __name__  # where pickle looks for it
        return globals().setdefault(name, found)

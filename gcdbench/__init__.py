"""A benchmark of defenses against black-box, score-based query attacks on image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcdbench.api.audit import Audit, audit
    from gcdbench.api.evaluation import Result, evaluate, price
    from gcdbench.api.serving import defend
    from gcdbench.engine.evidence import Evidence
    from gcdbench.models.endpoint import Endpoint, EndpointError

__all__ = [
    "Audit",
    "Endpoint",
    "EndpointError",
    "Evidence",
    "Result",
    "audit",
    "defend",
    "evaluate",
    "price",
]

# Imported on first use, so that --help and the reports do not import torch.
_LAZY_EXPORTS = {
    "Audit": "api.audit",
    "audit": "api.audit",
    "Endpoint": "models.endpoint",
    "EndpointError": "models.endpoint",
    "Evidence": "engine.evidence",
    "Result": "api.evaluation",
    "defend": "api.serving",
    "evaluate": "api.evaluation",
    "price": "api.evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'gcdbench' has no attribute {name!r}")
    return getattr(import_module(f"gcdbench.{_LAZY_EXPORTS[name]}"), name)

"""The names of the compact demo models, and their cache directories."""

from ..runtime.files import get_cache_path

COMPACT_ALBEF, COMPACT_CNN, COMPACT_LM = DEMO_MODELS = ("compact-albef", "compact-cnn", "compact-lm")
_CACHE_VERSION = "2"
"""Increment this when the demo data or the training of these models changes, to invalidate the cached models."""


def resolve_demo_model(name: str) -> str:
    """Return the cache directory of the demo model `name`. Any other name is returned unchanged."""
    return str(get_cache_path("compact", _CACHE_VERSION, name)) if name in DEMO_MODELS else name

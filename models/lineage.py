"""Which models a model derives from, and what they were trained on."""

import hashlib
from typing import Any

import torch
from torch import nn

from .base import RetrievalModel, hash_weights, memoize_digest


@memoize_digest
def _hash_weight_values(model: nn.Module) -> str:
    """Hash the histogram of all weights in bfloat16, which tensor names, layout and a cast to bfloat16 leave equal."""
    histogram = torch.zeros(1 << 16, dtype=torch.long)
    for weight in model.parameters():
        bit_patterns = weight.detach().flatten().bfloat16().view(torch.uint16).int()
        histogram += bit_patterns.bincount(minlength=len(histogram)).cpu()
    return hashlib.sha256(histogram.numpy().tobytes()).hexdigest()


def _list_nested_models(model: RetrievalModel) -> list[RetrievalModel]:
    """`model`, then any models that it wraps, such as the members of an ensemble."""
    return [module for module in model.modules() if isinstance(module, RetrievalModel)]


def compute_lineage(model: RetrievalModel) -> set[str]:
    """Return hashes of `model`, the models that it wraps, and all their recorded ancestors.

    Two models are related if their sets intersect once each has its own `hash_weights` added.
    """
    models = _list_nested_models(model)
    hashes = {*map(_hash_weight_values, models), *map(hash_weights, models[1:]), *collect_recorded(model, "lineage")}
    return hashes | {
        nested_model.record[key]
        for nested_model in models
        for key in ("base_sha256", "start_sha256")
        if nested_model.record.get(key)
    }


def collect_recorded(model: RetrievalModel, key: str) -> set[str]:
    """Return the union of the lists under `key` in the records of `model` and of the models that it wraps."""
    return {value for nested_model in _list_nested_models(model) for value in nested_model.record.get(key, ())}


def inherit_history(model: RetrievalModel, record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` for an export of `model`, extended by the history in the record that `model` was loaded with."""
    inherited = {key: collect_recorded(model, key) for key in ("trained_on", "trained_against")}
    inherited["lineage"] = compute_lineage(model)
    return record | {key: sorted({*values, *record.get(key, ())}) for key, values in inherited.items()}

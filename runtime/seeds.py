"""Deterministic random streams, each keyed only by the values that identify its purpose."""

import torch

from .files import hash_json


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends only on the JSON-serializable `parts`, and is equal in every process."""
    return int(hash_json(*parts)[:16], 16) >> 1


def make_generator(*parts: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a torch generator on `device`, seeded with `derive_seed(*parts)`."""
    return torch.Generator(device).manual_seed(derive_seed(*parts))

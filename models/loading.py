"""Loading the model that a spec names."""

import os
from pathlib import Path

import torch

from ..runtime.devices import get_compute_dtype, get_default_device
from ..runtime.errors import VlarmorError
from ..runtime.settings import Precision
from .adapters.ensemble import Ensemble
from .base import RetrievalModel
from .record import read_record
from .registry import FAMILIES, list_exported_families
from .specs import (
    ALBEF_WEIGHTS,
    EXPORT_SCHEME,
    OPEN_CLIP_WEIGHTS,
    RECORD_FILE,
    get_model_label,
    list_member_specs,
    parse_spec,
    resolve_local_path,
    split_open_clip,
    split_python,
    to_spec,
)


def load_model(
    spec: Path | str, device: torch.device | str | None = None, precision: Precision = "fp32"
) -> RetrievalModel:
    """Return the model that `spec` names, on `device` and in `precision`, in eval mode and without weight gradients.

    If `device` is None, a GPU is used if there is one. Raises VlarmorError if it cannot be loaded. See docs/models.md.
    """
    family, target = parse_spec(spec := to_spec(spec))
    if family == "ensemble":
        ensemble = Ensemble([load_model(member, device, precision) for member in list_member_specs(spec)])
        ensemble.name = get_model_label(spec)
        return ensemble.eval()
    if family == EXPORT_SCHEME:
        family = _read_exported_family(Path(target))
    model = FAMILIES[family].load_target(target)
    model.name = get_model_label(spec)
    directory = find_record_directory(family, target)
    # Path.is_file raises OSError if the target is a URL that exceeds the file name limit.
    if directory and os.path.isfile(directory / RECORD_FILE):  # noqa: PTH113
        model.record = read_record(directory)
    device = get_default_device() if device is None else torch.device(device)
    return model.to(device, get_compute_dtype(precision, device)).eval().requires_grad_(False)


def find_record_directory(family: str, target: str) -> Path | None:
    """Return the directory that would contain the record of `target`, also if `target` is an export's weights file."""
    if family == "python":
        return split_python(target)[2]
    if family == "open_clip":
        name, _, file = split_open_clip(target)
        target = file or name.removeprefix("local-dir:")
    path = resolve_local_path(target)
    return path.parent if path.name in (ALBEF_WEIGHTS, OPEN_CLIP_WEIGHTS) else path


def _read_exported_family(directory: Path) -> str:
    family = (record := read_record(directory)).get("family")
    if family == "custom":
        # An exported directory is untrusted input, so it never selects code to import.
        raise VlarmorError(
            f"{directory}: contains the weights of a model defined in Python; name the function that builds it, as in "
            f"python:MODULE_OR_FILE:FUNCTION@{directory}. Its recorded base model is {record.get('base_model')!r}."
        )
    if family not in (exported_families := list_exported_families()):
        raise VlarmorError(
            f"{directory / RECORD_FILE}: unknown family {family!r}; known: {', '.join(exported_families)}"
        )
    return family

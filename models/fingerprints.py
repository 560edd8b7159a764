"""Digests of what determines a model's outputs besides its weights: code, configuration and tokenization."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from ..runtime.files import hash_file, hash_json
from .adapters.ensemble import Ensemble
from .base import RetrievalModel
from .saliency import get_token_ids

_LIBRARY_PACKAGES = "vlarmor", "torch", "torchvision", "transformers", "tokenizers", "timm", "open_clip"
_DISTRIBUTIONS = "torch", "torchvision", "transformers", "tokenizers", "timm", "open_clip_torch", "pillow"
_TOKENIZER_BATCH_SIZE = 512


def _is_library_object(value: object) -> bool:
    if isinstance(value, partial):
        return _is_library_object(value.func)
    return (getattr(value, "__module__", None) or "").partition(".")[0] in _LIBRARY_PACKAGES


def uses_only_library_code(model: nn.Module) -> bool:
    """Return whether `model` has no `python:` builder, and no class, hook or callable attribute defined by the user."""
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        callables = [type(module), *hooks, *filter(callable, vars(module).values())]
        if getattr(module, "builder", None) or not all(map(_is_library_object, callables)):
            return False
    return True


@cache
def _hash_installed_code() -> str:
    """The digest of vlarmor's own source, and of the versions of the libraries that compute embeddings."""
    root = Path(__file__).parents[1]
    packages = "runtime", "data", "models", "attacks", "evaluation", "training"
    files = sorted(file for package in packages for file in (root / package).rglob("*.py"))
    return hash_json(list(map(hash_file, files)), list(map(metadata.version, _DISTRIBUTIONS)))


def hash_implementation(model: nn.Module) -> str | None:
    """Return a digest of the code, layers, configs, dtype and device type of `model`.

    Returns None if it runs a user's code, which may read any file or global state, so its outputs must not be cached.
    """
    if not uses_only_library_code(model):
        return None
    configs = {id(config): config for module in model.modules() if (config := getattr(module, "config", None))}
    weight = next(model.parameters())
    return hash_json(
        _hash_installed_code(), repr(model), list(map(repr, configs.values())), str(weight.dtype), weight.device.type
    )


@torch.no_grad()
def hash_tokenization(model: nn.Module, encode: Callable[[list[str]], object], captions: Sequence[str]) -> str:
    """Return a digest of the token ids that `encode` passes to the embedding table of `model` for `captions`."""
    digest = hashlib.sha256()
    for start in range(0, len(captions), _TOKENIZER_BATCH_SIZE):
        ids = get_token_ids(model, encode, captions[start : start + _TOKENIZER_BATCH_SIZE])
        digest.update(repr(ids).encode())
    return digest.hexdigest()


def hash_inputs(model: RetrievalModel, captions: Sequence[str]) -> dict[str, str]:
    """Return digests of how the library code in `model` tokenizes `captions`, and of its `python:` source files."""
    members = model.members if isinstance(model, Ensemble) else [model]
    tokens = [
        hash_tokenization(member, member.encode_texts, captions) for member in members if uses_only_library_code(member)
    ]
    sources = [member.builder_sha256 for member in members if member.builder_sha256]
    return {name: hash_json(digests) for name, digests in (("tokenizer", tokens), ("model code", sources)) if digests}


def hash_source_files(module: ModuleType) -> str:
    """Return a digest of the source of `module` and, transitively, of its imports that are not installed packages."""
    library_directories = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    sources, pending = {}, [module]
    while pending:
        current = pending.pop()
        path = Path(getattr(current, "__file__", None) or "")
        is_dependency = current is not module and (
            current.__name__.partition(".")[0] in _LIBRARY_PACKAGES
            or any(map(path.is_relative_to, library_directories))
        )
        if path.suffix != ".py" or path in sources or is_dependency:
            continue
        sources[path] = hash_file(path)
        names = []
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    parent = importlib.util.resolve_name("." * node.level + (node.module or ""), current.__package__)
                    names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
        pending += filter(None, map(sys.modules.get, names))
    return hash_json(sorted(sources.values()))

"""A user-defined model, built by the function that a `python:` spec names."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from safetensors import SafetensorError
from safetensors.torch import load_model as load_weights

from ...runtime.errors import VlarmorError, wrap_errors
from ...runtime.files import hash_json
from ...runtime.settings import suggest_close_match
from ...runtime.storage import StoragePath
from ..base import RetrievalModel
from ..fingerprints import hash_source_files
from ..specs import CUSTOM_WEIGHTS, resolve_local_path, split_python


def load_custom(target: str) -> RetrievalModel:
    """Call MODULE_OR_FILE:FUNCTION in `target`, and load the weights of the exported directory after any `@`.

    Raises VlarmorError if the function is missing, requires arguments or does not return a RetrievalModel.
    """
    source, function_name, directory = split_python(target)
    if source.endswith(".py"):
        source = str(resolve_local_path(source).resolve())
    # Appended to sys.path, so that sibling modules can be imported and shadow no library.
    if (import_directory := str(Path(source).parent if source.endswith(".py") else Path.cwd())) not in sys.path:
        sys.path.append(import_directory)
    with wrap_errors(f"python:{target}", ImportError, SyntaxError, OSError):
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not callable(build := getattr(module, function_name, None)):
        callable_names = [name for name, value in vars(module).items() if callable(value)]
        raise VlarmorError(
            f"{source}: has no function {function_name!r}; {suggest_close_match(function_name, callable_names)}"
        )
    with wrap_errors(
        f"{source}: {function_name} must build the model without arguments, so name a function that does", TypeError
    ):
        inspect.signature(build).bind()
    model = build()
    if not isinstance(model, RetrievalModel):
        raise VlarmorError(f"{source}: {function_name}() returned a {type(model).__name__}, not a RetrievalModel")
    if directory:
        with wrap_errors(directory / CUSTOM_WEIGHTS, RuntimeError, SafetensorError, OSError):
            load_weights(model, directory / CUSTOM_WEIGHTS)
    model.builder, model.builder_sha256 = f"{source}:{function_name}", hash_source_files(module)
    if not type(model).__module__.startswith("vlarmor."):
        model.family = "custom"  # Otherwise a subclass of a built-in model would be reloaded as its base class.
    return model


def _import_file(file: Path) -> ModuleType:
    # A unique module name, so that a user's `model.py` neither shadows a package nor collides with another `model.py`.
    spec = importlib.util.spec_from_file_location(f"vlarmor_user_{hash_json(str(file))[:16]}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not `exec_module`, whose bytecode cache misses an edit that keeps the file's size and its mtime in seconds.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def get_reload_spec(model: RetrievalModel, directory: StoragePath) -> str:
    """Return the spec that loads `model` with the weights in `directory`. Without a builder, it names the class."""
    builder = model.builder or f"{type(model).__module__}:{type(model).__name__}"
    return f"python:{builder}@{directory}"

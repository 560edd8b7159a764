"""A recipe's output directory: which job owns it, and the files that summarize the job."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..data.pairs import Pairs
from ..evaluation.reporting.report import write_report
from ..evaluation.results import RESULTS_FILE, Results
from ..models.record import read_record
from ..runtime.distributed import get_distributed_state, run_on_main_process
from ..runtime.errors import VlarmorError
from ..runtime.files import write_text
from ..runtime.logging import get_logger
from ..runtime.output_directory import check_config_unchanged, lock_output_directory
from ..runtime.redaction import redact_path
from ..runtime.storage import StoragePath
from .recipe import Recipe, StudyRecipe, format_recipe, load_recipe

logger = get_logger(__name__)

_RECIPE_FILE = "recipe.yaml"
_STUDY_JOB, _TRAINING_JOB, _MEASUREMENT_JOB = "a study", "training", "a measurement without training"


def _get_job_type(is_study: bool, has_training: bool) -> str:
    return _STUDY_JOB if is_study else _TRAINING_JOB if has_training else _MEASUREMENT_JOB


def _describe_stored_job(directory: StoragePath) -> dict[str, str]:
    """Infer the type, model hash and test data hash of the job that wrote `directory`, as far as it records them."""
    has_training_outputs = any((directory / name).exists() for name in ("model", "shards/train-0"))
    if not (directory / RESULTS_FILE).exists():
        return {"job type": _TRAINING_JOB} if has_training_outputs else {}
    results = Results.read(directory)
    job = {"job type": _get_job_type(bool(results.axis), bool(results.training) or has_training_outputs)}
    if results.trials:
        job |= {"model": results.trials[0].model_sha256, "data.test": results.trials[0].data_sha256}
    return job


@contextmanager
def lock_run_directory(recipe: Recipe, test_pairs: Pairs, model_sha256: str | None = None) -> Iterator[None]:
    """Lock `recipe.output`. Raises VlarmorError if its job has another type, `test_pairs` or `model_sha256`."""
    job_type = _get_job_type(isinstance(recipe, StudyRecipe), bool(getattr(recipe, "train", None)))
    job = {"job type": job_type, "data.test": test_pairs.digest} | ({"model": model_sha256} if model_sha256 else {})
    with lock_output_directory(recipe.output_directory, {}):
        stored_job = run_on_main_process(lambda: _describe_stored_job(recipe.output_directory))
        check_config_unchanged(recipe.output_directory, {key: stored_job.get(key, job[key]) for key in job}, job)
        yield


def _format_repeat_command(recipe: Recipe) -> str:
    """Return the command that reruns the resolved recipe with the rank count of training, without local paths."""
    path, rank_count = recipe.output_directory / _RECIPE_FILE, get_distributed_state().num_processes
    if getattr(recipe, "train", None):
        rank_count = read_record(recipe.output_directory / "model")["training"]["ranks"]
    if isinstance(path, Path) and path.is_relative_to(Path.cwd()) and Path.cwd() != Path.cwd().parent:
        path = path.relative_to(Path.cwd())
    launcher = f"accelerate launch --multi_gpu --num_processes {rank_count}" if rank_count > 1 else "vlarmor run"
    return f"{launcher} {shlex.quote(str(path)) if redact_path(str(path)) == str(path) else f'RUN/{_RECIPE_FILE}'}"


def _write_recipe(recipe: Recipe) -> None:
    """Write the resolved recipe, unless the file has these settings already: it may also have the user's comments."""
    path = recipe.output_directory / _RECIPE_FILE
    with suppress(VlarmorError):
        if format_recipe(load_recipe(path)) == format_recipe(recipe):
            return
    write_text(path, format_recipe(recipe))


def write_run_outputs(recipe: Recipe, results: Results) -> Results:
    """Write the resolved `recipe`, `results` and the report to `recipe.output`. Return `results` with its `command`."""
    results = results.model_copy(update={"command": _format_repeat_command(recipe)})

    def write_files() -> None:
        _write_recipe(recipe)
        results.write(recipe.output_directory)
        logger.info(f"Report: {write_report(results, recipe.output_directory)}")

    run_on_main_process(write_files)
    return results

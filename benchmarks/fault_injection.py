"""Signal a recipe at random times, restart it, and check that it ends like an uninterrupted run. Linux only.

Each run is forked from this process, which has imported the libraries, so that no signal arrives during imports.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from vlarmor.runtime.files import get_cache_path
from vlarmor.workflow.entry_point import cli_context, run_recipe
from vlarmor.workflow.recipe import load_recipe

_PRELOADED_MODULES = ("vlarmor.workflow.pipeline", "vlarmor.evaluation.reporting.plots", "deepspeed")
_SignalCounts = Counter[tuple[str, str]]
"""Counts by signal name and pipeline stage."""


def _make_job_directory(root: Path) -> Path:
    """Create a directory with its own cache, which shares only the demo models."""
    directory = Path(tempfile.mkdtemp(dir=root))
    (directory / "cache").mkdir()
    (directory / "cache" / "compact").symlink_to(get_cache_path("compact"))
    return directory


def _fork_run(recipe: str, overrides: list[str], directory: Path) -> int:
    """Run `recipe` in a child process that writes `run/` and `log` into `directory`, and return its pid."""
    if pid := os.fork():
        return pid
    exit_code = 1
    try:
        os.environ["VLARMOR_CACHE"] = str(directory / "cache")
        log_descriptor = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for descriptor in (1, 2):
            os.dup2(log_descriptor, descriptor)
        overrides = [*overrides, f"output={directory / 'run'}", "train.checkpoint_minutes=0.01"]
        with cli_context():
            run_recipe(load_recipe(recipe, overrides))
        exit_code = 0
    except SystemExit as error:
        exit_code = int(error.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)  # Unwinding into the parent's frames would delete its temporary directory.


def _read_outcome(run_directory: Path) -> object:
    """Return the hashes of the weights and the shards, and every rank."""
    trials = json.loads((run_directory / "results.json").read_text())["trials"]
    return [[trial[key] for key in ("model_sha256", "shards_sha256", "clean", "attacked")] for trial in trials]


def _detect_stage(run_directory: Path) -> str:
    if (run_directory / "model").exists():
        return "evaluation"
    return "training" if (run_directory / "model.checkpoints").exists() else "generation"


def _has_partial_files(run_directory: Path, expected_directory: Path) -> bool:
    """Return whether a shard or weight file under its final name differs from that in `expected_directory`."""
    return any(
        path.read_bytes() != (expected_directory / path.relative_to(run_directory)).read_bytes()
        for pattern in ("shards/**/*.tar", "model/*.*")
        for path in run_directory.glob(pattern)
        if path.suffix not in (".json", ".md")
    )


def _run_with_signals(
    start_run: Callable[[Path], int],
    directory: Path,
    expected_directory: Path,
    signals: list[signal.Signals],
    sample_delay: Callable[[], float],
) -> tuple[_SignalCounts, bool]:
    """Restart one job until it exits by itself, and after each `sample_delay()` seconds pop and send one of `signals`.

    Return the signals sent, and whether the job recovered from all of them.
    """
    run_directory, sent, is_intact = directory / "run", _SignalCounts(), True
    while True:
        pid = start_run(directory)
        deadline = time.monotonic() + sample_delay()
        while not (status := os.waitpid(pid, os.WNOHANG))[0] and (not signals or time.monotonic() < deadline):
            time.sleep(0.01)
        exited_pid, exit_status = status
        if exited_pid:
            is_complete = is_intact and exit_status == 0
            return sent, is_complete and _read_outcome(run_directory) == _read_outcome(expected_directory)
        os.kill(pid, next_signal := signals.pop())
        os.waitpid(pid, 0)
        sent[next_signal.name, _detect_stage(run_directory)] += 1
        if _has_partial_files(run_directory, expected_directory) or "Traceback" in (directory / "log").read_text():
            is_intact = False


def main() -> None:
    """Run the recipe once without signals, then with them, and print the recoveries by signal and stage."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value")
    parser.add_argument("--kills", type=int, default=24, help="the number of SIGKILL signals")
    parser.add_argument("--interrupts", type=int, default=4, help="the number of SIGINT signals")
    arguments, rng = parser.parse_intermixed_args(), random.Random(0)
    for module in _PRELOADED_MODULES:
        import_module(module)
    signals = [signal.SIGKILL] * arguments.kills + [signal.SIGINT] * arguments.interrupts
    rng.shuffle(signals)
    start_run = partial(_fork_run, arguments.recipe, arguments.overrides)
    sent, recovered = _SignalCounts(), _SignalCounts()
    with tempfile.TemporaryDirectory() as root:
        start, reference_directory = time.monotonic(), _make_job_directory(Path(root))
        if os.waitpid(start_run(reference_directory), 0)[1]:
            raise SystemExit((reference_directory / "log").read_text())
        seconds = time.monotonic() - start
        while signals:
            directory = _make_job_directory(Path(root))
            counts, has_recovered = _run_with_signals(
                start_run, directory, reference_directory / "run", signals, lambda: rng.uniform(0.03, 0.45) * seconds
            )
            sent += counts
            if has_recovered:
                recovered += counts
            else:
                print(f"Not recovered: {dict(counts)}\n{(directory / 'log').read_text()[-2000:]}")
    print(f"An uninterrupted run takes {seconds:.0f} s.\n")
    print("| Signal | Stage | Sent | Recovered |\n| --- | --- | --- | --- |")
    for key in sorted(sent):
        print(f"| {' | '.join(key)} | {sent[key]} | {recovered[key]} |")


if __name__ == "__main__":
    main()

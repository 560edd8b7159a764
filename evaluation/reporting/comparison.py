"""Tables that compare the models of several runs."""

from collections.abc import Mapping
from typing import Literal

from ...data.threat_model import to_eps_255
from ...runtime.errors import VlarmorError
from ..bootstrap import compute_metric_rows, estimate_recall_difference
from ..metrics import DIRECTIONS, get_comparison_key
from ..results import Results, Trial
from .table import TextTable, format_difference, format_metric, join_directions
from .trial_pairs import SETTING_LABELS, format_test_label, pair_trials

_TestKey = tuple[object, ...]
_RanksField = Literal["clean", "attacked"]


def _get_test_key(trial: Trial) -> _TestKey:
    """Identify the test of `trial` independently of the evaluated model."""
    source_sha256 = None if trial.setting == "white_box" else trial.source_sha256
    return trial.setting, trial.attack, trial.variant, trial.threat_model.words, source_sha256


def _describe_conditions(results: Results) -> dict[str, str]:
    trials = [trial for trial in results.trials if trial.variant is None]
    eps, words = max(trial.threat_model.eps for trial in trials), max(trial.threat_model.words for trial in trials)
    galleries = sorted({f"{trial.counts.images} images ({trial.data_sha256[:12]})" for trial in trials})
    return {"budgets": f"eps {to_eps_255(eps)}/255 and {words} word", "galleries": ", ".join(galleries)}


def _check_comparable(runs: Mapping[str, Results]) -> None:
    for name, results in runs.items():
        if results.axis or not results.trials:
            raise VlarmorError(f"{name}: is a study or has no trials; compare only hardening or measurement runs")
    for condition in ("budgets", "galleries"):
        value_by_run = {name: _describe_conditions(results)[condition] for name, results in runs.items()}
        if len(set(value_by_run.values())) > 1:
            details = "; ".join(f"{name} has {value}" for name, value in value_by_run.items())
            raise VlarmorError(f"cannot compare runs with different {condition}: {details}")


def _collect_models(runs: Mapping[str, Results]) -> dict[str, tuple[dict[_TestKey, Trial], str]]:
    """Map each model's label to its trials and its training minutes. A base model of several runs appears once."""
    models, seen_hashes = {}, set()
    for stage in ("before", "after"):
        for name, results in runs.items():
            trials = [trial for pair in pair_trials(results) for trial in pair.trials if trial.stage == stage]
            for sha256, model in {trial.model_sha256: trial.model for trial in trials}.items():
                if stage == "after" or sha256 not in seen_hashes:
                    seen_hashes.add(sha256)
                    training = results.training if stage == "after" else None
                    label = f"{name} ({training.method if training else model})"
                    label = model if stage == "before" and model not in models else label
                    tests = {_get_test_key(trial): trial for trial in trials if trial.model_sha256 == sha256}
                    models[label] = tests, f"{training.seconds / 60:.1f}" if training else ""
    return models


def _format_recall(trial: Trial, ranks_field: _RanksField, with_interval: bool = True) -> str:
    field = "clean_recall" if ranks_field == "clean" else "robust_recall"
    rows = compute_metric_rows(trial, None)
    return join_directions(format_metric(row, field, with_interval) for row in rows if row.k == 1)


def _get_pairing_key(trial: Trial) -> tuple[object, ...]:
    """A worst case that stores no attack settings is identified by its members."""
    members = [] if trial.attack_settings else trial.members
    return *get_comparison_key(trial), frozenset((member.attack, member.modality, member.steps) for member in members)


def _format_recall_difference(trial: Trial, baseline: Trial, ranks_field: _RanksField) -> str:
    if ranks_field == "attacked" and _get_pairing_key(trial) != _get_pairing_key(baseline):
        return "not paired"
    ranks, baseline_ranks = getattr(trial, ranks_field), getattr(baseline, ranks_field)
    return join_directions(
        format_difference(estimate_recall_difference(trial, ranks, baseline_ranks, [direction]))
        for direction in DIRECTIONS
    )


def compare_runs(runs: Mapping[str, Results]) -> tuple[list[TextTable], list[str]]:
    """Return tables of R@1 for the models of the named `runs`, with the first model as the baseline, and notes.

    Raises VlarmorError if a run is a study or is empty, if budgets or galleries differ, or if no test is shared.
    """
    _check_comparable(runs)
    models = _collect_models(runs)
    baseline_label, (baseline, _) = next(iter(models.items()))
    shared_keys = [key for key in baseline if all(key in tests for tests, _ in models.values())]
    if not shared_keys:
        raise VlarmorError(f"{', '.join(runs)} have no test in common; evaluate them with the same attack")
    columns: dict[str, tuple[_TestKey, _RanksField]] = {"Clean": (shared_keys[0], "clean")}
    for key in shared_keys:
        columns[f"{SETTING_LABELS[baseline[key].setting]}: {format_test_label(baseline[key])}"] = key, "attacked"
    overview_rows = [
        [label, *(_format_recall(tests[key], field, with_interval=False) for key, field in columns.values()), minutes]
        for label, (tests, minutes) in models.items()
    ]
    tables = [TextTable("R@1", ["Model", *columns, "Training minutes"], overview_rows)]
    for title, (key, field) in columns.items():
        rows = [
            [
                label,
                _format_recall(tests[key], field),
                "" if label == baseline_label else _format_recall_difference(tests[key], baseline[key], field),
            ]
            for label, (tests, _) in models.items()
        ]
        tables.append(TextTable(title, ["Model", "R@1", f"R@1 minus that of {baseline_label}, paired"], rows))

    notes = [f"{name}: {finding.sentence}" for name, results in runs.items() for finding in results.findings]
    omitted_labels = {
        format_test_label(tests[key]) for tests, _ in models.values() for key in tests if key not in shared_keys
    }
    if omitted_labels:
        notes.append(f"Omitted, because not every model was evaluated on them: {'; '.join(sorted(omitted_labels))}.")
    for key in shared_keys:
        if len({_get_pairing_key(tests[key]) for tests, _ in models.values()}) > 1:
            test_label = format_test_label(baseline[key])
            notes.append(f"The attack settings or the examples of “{test_label}” differ between the runs.")
    return tables, notes

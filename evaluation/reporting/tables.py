"""Tables for the results of a hardening or measurement run."""

from collections.abc import Iterator
from itertools import product

from ...models.card import DIRECTION_NAMES
from ..bootstrap import estimate_mean_asr
from ..metrics import DIRECTIONS
from ..results import MetricRow, Setting, Trial
from .attackers import describe_budget
from .table import TextTable, format_difference, format_metric, join_directions
from .trial_pairs import SETTING_LABELS, TrialPair, format_test_label

_UNPAIRED_METRIC_LABELS = {"clean_recall": "Clean recall", "robust_recall": "Robust recall", "asr": "ASR"}
_PAIRED_METRIC_LABELS = _UNPAIRED_METRIC_LABELS | {"asr_common": "ASR on common queries"}
_OVERVIEW_COLUMNS = {
    "Clean R@1": ("clean_recall", 1),
    "Robust R@1": ("robust_recall", 1),
    "Robust R@10": ("robust_recall", 10),
    "ASR@1": ("asr", 1),
}
_SETTING_DESCRIPTIONS: dict[Setting, str] = {
    "white_box": "The examples were generated on the evaluated model. This is the strongest evidence of robustness.",
    "transfer": "The examples were generated on an unrelated model.",
    "replay": (
        "The examples were generated on a related model, such as this one before hardening. "
        "They overestimate robustness."
    ),
}


def _format_pair_label(pair: TrialPair) -> str:
    return format_test_label(pair.last) if pair.before else f"{pair.last.model}: {format_test_label(pair.last)}"


def _list_label_cells(pair: TrialPair) -> list[str]:
    """Return the first column of the metric rows of `pair`: its test, and below it what the attacker may change."""
    return [_format_pair_label(pair), f"changes {describe_budget(pair.last)}", "", ""]


def build_overview_table(pairs: list[TrialPair]) -> TextTable:
    """Return a table with one row of recall and ASR per trial of `pairs`, without intervals."""

    def format_cell(metric_rows: list[MetricRow], field: str, k: int) -> str:
        return join_directions(format_metric(row, field, with_interval=False) for row in metric_rows if row.k == k)

    has_both_stages = len({trial.stage for pair in pairs for trial in pair.trials}) > 1
    rows = [
        [
            SETTING_LABELS[trial.setting].lower() + (f", {trial.stage}" if has_both_stages else ""),
            _format_pair_label(pair),
            *(format_cell(metric_rows, field, k) for field, k in _OVERVIEW_COLUMNS.values()),
        ]
        for pair in pairs
        for trial, metric_rows in zip(pair.trials, pair.rows_by_trial, strict=True)
    ]
    header = ["Test", "Attack", *_OVERVIEW_COLUMNS]
    return TextTable("Percent, as image to text / text to image", header, rows, label_column_count=2)


def _iter_metric_cells(pair: TrialPair, field: str, k: int) -> Iterator[str]:
    """Yield, per direction, the metric `field` before, after and its change, or one value for an unpaired trial."""
    for direction in DIRECTIONS:
        for rows in pair.rows_by_trial:
            yield from (format_metric(row, field) for row in rows if (row.direction, row.k) == (direction, k))
        deltas = (delta for delta in pair.deltas if (delta.direction, delta.k) == (direction, k))
        yield from (format_difference(getattr(delta, field)) for delta in deltas)


def build_setting_tables(pairs: list[TrialPair], k: int) -> list[TextTable]:
    """Return the metrics of `pairs` at `k`, with one table per setting for paired trials and one for unpaired."""
    tables = []
    for (setting, setting_label), is_paired in product(SETTING_LABELS.items(), (True, False)):
        metric_labels = _PAIRED_METRIC_LABELS if is_paired else _UNPAIRED_METRIC_LABELS
        rows = [
            [_list_label_cells(pair)[index], metric_label, *_iter_metric_cells(pair, field, k)]
            for pair in pairs
            if (pair.last.setting, pair.before is not None) == (setting, is_paired)
            and all(k <= (trial.depth or k) for trial in pair.trials)
            for index, (field, metric_label) in enumerate(metric_labels.items())
        ]
        if rows:
            suffixes = [", before", ", after", ", change"] if is_paired else [""]
            columns = [name.capitalize() + suffix for name in DIRECTION_NAMES.values() for suffix in suffixes]
            title, description = f"{setting_label}, at rank {k}", _SETTING_DESCRIPTIONS[setting]
            tables.append(TextTable(title, ["Attack", "", *columns], rows, description, label_column_count=2))
    return tables


def build_suite_tables(pairs: list[TrialPair]) -> list[TextTable]:
    """Return a table of the cumulative recall after each suite attack, or no table if `pairs` has no worst case."""
    rows = [
        [trial.stage, trial.attack, member.attack, str(member.steps or ""), str(member.images), recall]
        for pair in pairs
        for trial in pair.trials
        for member in (trial.members if trial.variant is None else ())
        for recall in [f"{member.tr:.1f} / {member.ir:.1f}"]
    ]
    header = ["Stage", "Row", "Attack", "Steps", "Images attacked", "Cumulative robust R@1"]
    description = (
        "Each attack runs on the queries that are still correct, after those of the rows that this row includes. "
        "If the last attacks barely reduce recall, additional ones are unlikely to."
    )
    return [TextTable("Attacks of the worst case", header, rows, description, label_column_count=3)] if rows else []


def build_asr_matrix(trials: list[Trial]) -> tuple[list[str], dict[str, dict[str, list[float | None]]]]:
    """Return the models of `trials`, and ASR@1 in percent indexed as [attack and source][model][direction]."""
    matrix: dict[str, dict[str, list[float | None]]] = {}
    for trial in (trial for trial in trials if trial.variant is None and trial.depth is None):
        estimates = [estimate_mean_asr([trial], [direction], 1) for direction in DIRECTIONS]
        rates_by_model = matrix.setdefault(f"{trial.arm or trial.attack} on {trial.source}", {})
        rates_by_model[trial.model] = [estimate and estimate.value for estimate in estimates]
    return list(dict.fromkeys(trial.model for trial in trials)), matrix


def _describe_cfsa(trial: Trial) -> str:
    if trial.cfsa is None or trial.cfsa.tau is None:
        return "skipped" if trial.cfsa else ""
    surrogate = f" of {trial.cfsa.second_surrogate.name}" if trial.cfsa.second_surrogate else ""
    gate = f"tau {trial.cfsa.tau:.3f}; gate open for {trial.counts.gate_open} images"
    return f"{trial.cfsa.layers} layers{surrogate}; {gate}"


def build_provenance_tables(trials: list[Trial]) -> list[TextTable]:
    """Return two tables for `trials`: the threat model and data of each shard set, and each model's weight hash."""
    trial_by_shards = {trial.shards_sha256: trial for trial in trials if trial.depth is None}
    shard_rows = [
        [
            f"{trial.attack} on {trial.source}",
            f"changes {describe_budget(trial)}; canvas {' × '.join(map(str, trial.threat_model.canvas))}",
            f"{trial.counts.images} images and {trial.counts.captions} captions of {trial.data} "
            f"({trial.data_sha256[:12]}); {trial.skipped} skipped, {trial.counts.edited_captions} captions changed",
            _describe_cfsa(trial),
        ]
        for trial in trial_by_shards.values()
    ]
    names_and_hashes = dict.fromkeys(
        entry for trial in trials for entry in ((trial.model, trial.model_sha256), (trial.source, trial.source_sha256))
    )
    shard_header = ["Examples", "Attacker", "Gallery", "CFSA"]
    return [
        TextTable("Threat model and data", shard_header, shard_rows, label_column_count=4),
        TextTable("Models", ["Model", "Weights SHA-256"], list(map(list, names_and_hashes)), label_column_count=2),
    ]

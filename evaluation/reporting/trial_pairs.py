"""A run's trials in display order, with the same test before and after hardening paired."""

from dataclasses import dataclass
from functools import cached_property

from ..bootstrap import compute_metric_deltas, compute_metric_rows
from ..metrics import find_paired_trial
from ..results import (
    ATTACKED_UPLOAD,
    WORST_CASE,
    WORST_CASE_IMAGE,
    WORST_CASE_JOINT,
    WORST_CASE_TEXT,
    MetricDelta,
    MetricRow,
    Results,
    Setting,
    Trial,
)

SETTING_LABELS: dict[Setting, str] = {"white_box": "White-box", "transfer": "Transfer", "replay": "Replay"}
"""In display order."""
_WORST_CASE_LABELS = {
    WORST_CASE_JOINT: "worst case, images and text",
    WORST_CASE_IMAGE: "worst case, images only",
    WORST_CASE_TEXT: "worst case, text only",
    ATTACKED_UPLOAD: "one attacked upload",
    WORST_CASE: "worst case, any word",
}


def format_test_label(trial: Trial) -> str:
    """Return the attack, source and variant of `trial`, without the evaluated model."""
    label = _WORST_CASE_LABELS.get(trial.attack, trial.attack)
    if trial.attack == WORST_CASE and not trial.may_falsify_captions:
        label = "worst case"
    if trial.setting != "white_box":
        label += f" on {trial.source}"
    if trial.unseen:
        label += ", unseen in training"
    return f"{label}, {trial.variant}" if trial.variant else label


@dataclass(frozen=True)
class TrialPair:
    """One test: its `last` trial, and the paired trial `before` hardening if there is one.

    Metrics are recomputed from the ranks, so that results from earlier versions have all of them.
    """

    before: Trial | None
    last: Trial

    @property
    def trials(self) -> list[Trial]:
        """`before`, if present, and `last`."""
        return [self.before, self.last] if self.before else [self.last]

    @cached_property
    def rows_by_trial(self) -> list[list[MetricRow]]:
        """The metric rows of each of `trials`."""
        return [compute_metric_rows(trial, find_paired_trial(trial, self.trials)) for trial in self.trials]

    @cached_property
    def deltas(self) -> list[MetricDelta]:
        """The metrics of `last` minus those of `before`. Empty for an unpaired trial."""
        return compute_metric_deltas(self.before, self.last) if self.before else []


def pair_trials(results: Results) -> list[TrialPair]:
    """Pair the trials of `results`, and sort them with the strongest evidence of robustness first."""
    pairs = []
    for trial in results.trials:
        paired_trial = find_paired_trial(trial, results.trials)
        if paired_trial is None or find_paired_trial(paired_trial, results.trials) is not trial:
            pairs.append(TrialPair(None, trial))
        elif trial.stage == "after":
            pairs.append(TrialPair(paired_trial, trial))

    def get_sort_key(pair: TrialPair) -> tuple[int, bool, int]:
        trial = pair.last
        attack_index = [*_WORST_CASE_LABELS, trial.attack].index(trial.attack)
        return list(SETTING_LABELS).index(trial.setting), trial.variant is not None, attack_index

    return sorted(pairs, key=get_sort_key)

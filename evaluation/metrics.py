"""Per-query hits and recall from stored ranks, and the rules for pairing trials."""

import json
from collections.abc import Sequence
from itertools import product

import numpy as np

from .results import Direction, QueryOutcome, Ranks, Trial

RECALL_KS = (1, 5, 10)
SPAM_KS = (1, 10)
DIRECTIONS: tuple[Direction, ...] = ("tr", "ir")


def get_hits_at_k(ranks: Ranks, direction: Direction, k: int) -> np.ndarray:
    """Return a boolean (queries,) array that is true where a query of `direction` has a true match in its top `k`."""
    return np.array(getattr(ranks, direction)) < k


def compute_mean_recall(ranks: Ranks) -> float:
    """Return R@1 of `ranks` in percent, averaged over both directions."""
    return float(np.mean([100 * get_hits_at_k(ranks, direction, 1).mean() for direction in DIRECTIONS]))


def get_query_outcomes(trial: Trial, direction: Direction, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three (queries,) arrays for `direction`: clean hits at `k`, attacked hits at `k`, and image indices."""
    clean_hits, robust_hits = get_hits_at_k(trial.clean, direction, k), get_hits_at_k(trial.attacked, direction, k)
    return clean_hits, robust_hits, np.array(trial.owner) if direction == "ir" else np.arange(len(clean_hits))


def classify_queries(trials: Sequence[Trial]) -> dict[QueryOutcome, list[int]]:
    """Return the text queries by their outcome at rank 1 in `trials`: one, or before and after hardening."""
    before, after = (get_hits_at_k(trial.attacked, "ir", 1) for trial in (trials[0], trials[-1]))
    is_clean_hit = np.any([get_hits_at_k(trial.clean, "ir", 1) for trial in trials], 0)
    masks: dict[QueryOutcome, np.ndarray] = {
        "repaired": ~before & after,
        "broken": ~before & ~after & is_clean_hit,
        "regressed": before & ~after,
        "robust": before & after,
        "clean_miss": ~before & ~after & ~is_clean_hit,
    }
    return {outcome: np.flatnonzero(mask).tolist() for outcome, mask in masks.items() if mask.any()}


def list_directions_and_ks(trial: Trial) -> list[tuple[Direction, int]]:
    """List the (direction, k) pairs for which `trial` has metrics. A worst case has none beyond its `depth`."""
    return list(product(DIRECTIONS, (k for k in RECALL_KS if k <= (trial.depth or k))))


def get_comparison_key(trial: Trial) -> tuple[object, ...]:
    """Return the values that trials on two models must share to be comparable. The attack settings come last."""
    # A white-box attack is regenerated for each model, so its shards differ by design.
    shards_sha256 = None if trial.setting == "white_box" else trial.shards_sha256
    eps, words = trial.threat_model.eps, trial.threat_model.words
    settings = json.dumps(trial.attack_settings, sort_keys=True)
    return trial.setting, trial.attack, trial.variant, trial.data_sha256, eps, words, shards_sha256, settings


def is_hardened_from(after: Trial, before: Trial) -> bool:
    """Return whether the model of `after` was hardened from that of `before`. An unrecorded base matches any model."""
    return (before.stage, after.stage) == ("before", "after") and after.base_sha256 in (None, before.model_sha256)


def find_paired_trial(trial: Trial, trials: Sequence[Trial]) -> Trial | None:
    """Return the member of `trials` that is the same test as `trial` at the other stage, if there is exactly one."""
    related = (other for other in trials if is_hardened_from(trial, other) or is_hardened_from(other, trial))
    matches = [other for other in related if get_comparison_key(other) == get_comparison_key(trial)]
    return matches[0] if len(matches) == 1 else None

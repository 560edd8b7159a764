import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlarmor.evaluation import aggregate_trials
from vlarmor.evaluation.bootstrap import estimate_rate
from vlarmor.evaluation.results import Ranks


def replace_ranks(trial, clean, attacked, **overrides):
    ranks = {"clean": Ranks(tr=clean, ir=clean), "attacked": Ranks(tr=attacked, ir=attacked)}
    return trial.model_copy(update={**ranks, "owner": list(range(len(clean))), **overrides})


def test_asr_counts_only_clean_hits(control_trial):
    rows = aggregate_trials([replace_ranks(control_trial, [0, 0, 0, 0, 3, 20], [0, 1, 7, 30, 0, 30])]).rows
    expected_keys = [(direction, k) for direction in ("tr", "ir") for k in (1, 5, 10)]
    assert [(row.direction, row.k) for row in rows] == expected_keys
    assert [row.asr for row in rows[:3]] == [75, 40, 20]
    assert (rows[0].clean_recall, rows[0].robust_recall) == pytest.approx((400 / 6, 200 / 6))


def test_asr_common_counts_only_clean_hits_of_both_stages(control_trial):
    before = replace_ranks(control_trial, [0, 0, 0, 9], [0, 9, 9, 9])
    after = replace_ranks(control_trial, [0, 0, 9, 0], [0, 0, 9, 9], stage="after")
    results = aggregate_trials([before, after])
    assert (results.rows[0].asr_common, results.rows[6].asr_common) == (50, 0)
    delta = results.changes[0]
    assert (delta.clean_recall.value, delta.robust_recall.value, delta.asr_common.value) == (0, 25, -50)


def test_paired_delta_interval_is_narrower_than_unpaired_intervals(control_trial):
    before = replace_ranks(control_trial, [0] * 200, [0] * 100 + [9] * 100)
    after = replace_ranks(control_trial, [0] * 200, [0] * 110 + [9] * 90, stage="after")
    results = aggregate_trials([before, after])
    assert results.rows[6].robust_recall_low < 50 and results.changes[0].robust_recall.low > 0


def test_estimate_rate_widens_interval_for_correlated_captions():
    hits = np.repeat(np.arange(40) % 2 == 0, 5)
    _, correlated_low, correlated_high = estimate_rate(hits, np.ones_like(hits), np.arange(200) // 5)
    _, independent_low, independent_high = estimate_rate(hits, np.ones_like(hits), np.arange(200))
    assert correlated_high - correlated_low > 2 * (independent_high - independent_low)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9)), min_size=1))
def test_estimate_rate_interval_contains_value_and_has_positive_width(queries):
    hits, image_indices = map(np.array, zip(*queries, strict=True))
    value, low, high = estimate_rate(hits, np.ones_like(hits), image_indices)
    assert value == pytest.approx(100 * hits.mean()) and 0 <= low <= value <= high <= 100 and low < high

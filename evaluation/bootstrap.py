"""Metrics with 95% confidence intervals, from a bootstrap over images.

Galleries of equal size use the same resamples, so differences are paired and per-image difficulty cancels.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.stats import binomtest

from .metrics import DIRECTIONS, SPAM_KS, get_hits_at_k, get_query_outcomes, list_directions_and_ks
from .results import Direction, Estimate, MetricDelta, MetricRow, Ranks, SpamRow, SpamTrial, Trial, TrialKey

_RESAMPLE_COUNT = 2000
_INTERVAL_QUANTILES = (0.025, 0.975)


@lru_cache(2)
def _get_resample_weights(image_count: int) -> np.ndarray:
    """Return (1 + resamples, image_count) draw counts: a row of ones, then fixed-seed draws with replacement."""
    rng, weights = np.random.default_rng(0), np.ones((1 + _RESAMPLE_COUNT, image_count), np.float32)
    for resample in weights[1:]:
        resample[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
    return weights


@np.errstate(invalid="ignore")
def bootstrap_rate(hits: np.ndarray, query_mask: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """Return the percentage of `hits` among the queries in `query_mask`, on the full sample and then on each resample.

    All arguments have shape (queries,), and `image_indices` maps a query to its image. An empty resample gives NaN.
    """
    counts = np.stack([np.bincount(image_indices, mask) for mask in (hits & query_mask, query_mask)], 1)
    hit_counts, query_counts = (_get_resample_weights(len(counts)) @ counts.astype(np.float32)).astype(float).T
    return 100 * hit_counts / query_counts


def bootstrap_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of `values`, one per image, on the full sample and then on each resample."""
    return _get_resample_weights(len(values)) @ values / len(values)


def summarize_bootstrap(values: np.ndarray) -> Estimate | None:
    """Return `values[0]` with the percentile interval of the finite `values`, or None if it is not finite."""
    if not np.isfinite(values[0]):
        return None
    low, high = np.quantile(values[np.isfinite(values)], _INTERVAL_QUANTILES)
    return Estimate(value=float(values[0]), low=float(low), high=float(high))


def compute_wilson_interval(hit_count: int, query_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of `hit_count` out of `query_count`, in percent."""
    low, high = binomtest(hit_count, query_count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def estimate_rate(
    hits: np.ndarray, query_mask: np.ndarray, image_indices: np.ndarray
) -> tuple[float, float, float] | tuple[None, None, None]:
    """Return (value, low, high) in percent for the arguments of `bootstrap_rate`, or Nones if `query_mask` is empty.

    Images are resampled, because the captions of one image fail together. The interval is never narrower than
    Wilson's, because the bootstrap gives a rate of 0 or 100 zero width.
    """
    if not query_mask.any():
        return None, None, None
    rates = bootstrap_rate(hits, query_mask, image_indices)
    low, high = np.nanquantile(rates, _INTERVAL_QUANTILES)
    wilson_low, wilson_high = compute_wilson_interval(int(hits[query_mask].sum()), int(query_mask.sum()))
    return float(rates[0]), min(float(low), wilson_low), max(float(high), wilson_high)


def _summarize_rate_difference(differences: np.ndarray, query_count: int) -> Estimate | None:
    """Summarize the bootstrap `differences` of two rates, in percentage points.

    Resampling cannot produce a change that no query shows, so the half-width is at least the upper Wilson bound
    for 0 hits out of `query_count`.
    """
    if (estimate := summarize_bootstrap(differences)) is None:
        return None
    min_half_width = compute_wilson_interval(0, query_count)[1]
    low, high = max(estimate.value - min_half_width, -100), min(estimate.value + min_half_width, 100)
    return Estimate(value=estimate.value, low=min(estimate.low, low), high=max(estimate.high, high))


def _bootstrap_mean_asr(trials: Sequence[Trial], directions: Sequence[Direction], k: int) -> np.ndarray:
    outcomes = (get_query_outcomes(trial, direction, k) for trial in trials for direction in directions)
    rates = [bootstrap_rate(~robust_hits, clean_hits, indices) for clean_hits, robust_hits, indices in outcomes]
    return np.mean(rates, 0)


def estimate_mean_asr(trials: Sequence[Trial], directions: Sequence[Direction], k: int) -> Estimate | None:
    """Return ASR@`k` in percent, averaged over `trials` and `directions`, or None if any has no clean hit."""
    return summarize_bootstrap(_bootstrap_mean_asr(trials, directions, k))


def estimate_asr_difference(
    trials: Sequence[Trial], baseline: Sequence[Trial], directions: Sequence[Direction], k: int
) -> Estimate | None:
    """Return the mean ASR@`k` of `trials` minus that of `baseline`, in percentage points, or None if undefined."""
    query_count = sum(
        int(get_hits_at_k(trial.clean, direction, k).sum()) for trial in trials for direction in directions
    )
    differences = _bootstrap_mean_asr(trials, directions, k) - _bootstrap_mean_asr(baseline, directions, k)
    return _summarize_rate_difference(differences, query_count)


@np.errstate(invalid="ignore", divide="ignore")
def estimate_robust_query_ratio(
    trials: Sequence[Trial], baseline: Sequence[Trial], directions: Sequence[Direction], k: int
) -> Estimate | None:
    """Return (100 - mean ASR@`k`) of `trials` divided by that of `baseline`, or None if undefined."""
    asr, baseline_asr = _bootstrap_mean_asr(trials, directions, k), _bootstrap_mean_asr(baseline, directions, k)
    return summarize_bootstrap((100 - asr) / (100 - baseline_asr))


def estimate_recall_difference(
    trial: Trial, ranks: Ranks, baseline: Ranks, directions: Sequence[Direction] = DIRECTIONS, k: int = 1
) -> Estimate:
    """Return the mean R@`k` of `ranks` minus that of `baseline` on the gallery of `trial`, in percentage points."""
    differences = []
    for direction in directions:
        image_indices = get_query_outcomes(trial, direction, k)[2]
        all_queries = np.ones(len(image_indices), bool)
        recall = bootstrap_rate(get_hits_at_k(ranks, direction, k), all_queries, image_indices)
        baseline_recall = bootstrap_rate(get_hits_at_k(baseline, direction, k), all_queries, image_indices)
        differences.append(recall - baseline_recall)
    query_count = sum(len(getattr(ranks, direction)) for direction in directions)
    estimate = _summarize_rate_difference(np.mean(differences, 0), query_count)
    assert estimate is not None
    return estimate


def compute_metric_rows(trial: Trial, paired_trial: Trial | None) -> list[MetricRow]:
    """Return the recall and ASR of `trial` for each direction and k. `asr_common` is None without a `paired_trial`.

    ASR@k is the percentage of the clean hits at k that are misses under attack.
    """
    rows, key_fields = [], {name: getattr(trial, name) for name in TrialKey.model_fields}
    for direction, k in list_directions_and_ks(trial):
        clean_hits, robust_hits, image_indices = get_query_outcomes(trial, direction, k)
        all_queries = np.ones_like(clean_hits)
        paired_hits = ~all_queries if paired_trial is None else get_hits_at_k(paired_trial.clean, direction, k)
        hits_and_masks = {
            "clean_recall": (clean_hits, all_queries),
            "robust_recall": (robust_hits, all_queries),
            "asr": (~robust_hits, clean_hits),
            "asr_common": (~robust_hits, clean_hits & paired_hits),
        }
        metrics = {
            name + suffix: value
            for name, (hits, query_mask) in hits_and_masks.items()
            for suffix, value in zip(("", "_low", "_high"), estimate_rate(hits, query_mask, image_indices), strict=True)
        }
        fields = key_fields | metrics | {"direction": direction, "k": k, "images": trial.counts.images}
        rows.append(MetricRow.model_validate(fields))
    return rows


def compute_spam_rows(trial: SpamTrial) -> list[SpamRow]:
    """Return the share of the target queries of `trial` for which the upload is in the top 1, and in the top 10."""
    rows, image_indices = [], np.array(trial.query_to_image)
    for k in SPAM_KS:
        rates = estimate_rate(np.array(trial.attacked) < k, np.ones(len(image_indices), bool), image_indices)
        fields = {name: getattr(trial, name) for name in (*TrialKey.model_fields, "queries_per_image")}
        fields |= {"k": k, "images": image_indices.max() + 1, "clean_rate": 100 * np.mean(np.array(trial.clean) < k)}
        rows.append(SpamRow.model_validate(fields | dict(zip(("rate", "rate_low", "rate_high"), rates, strict=True))))
    return rows


def compute_metric_deltas(before: Trial, after: Trial) -> list[MetricDelta]:
    """Return each metric of `after` minus that of `before`, for each direction and k that both trials have."""
    deltas = []
    for direction, k in list_directions_and_ks(after):
        if (direction, k) not in list_directions_and_ks(before):
            continue
        clean_hits_before, robust_hits_before, image_indices = get_query_outcomes(before, direction, k)
        clean_hits_after, robust_hits_after, _ = get_query_outcomes(after, direction, k)
        common_hits = clean_hits_before & clean_hits_after
        asr_before = bootstrap_rate(~robust_hits_before, common_hits, image_indices)
        asr_after = bootstrap_rate(~robust_hits_after, common_hits, image_indices)
        deltas.append(
            MetricDelta(
                **{name: getattr(after, name) for name in TrialKey.model_fields},
                direction=direction,
                k=k,
                clean_recall=estimate_recall_difference(after, after.clean, before.clean, [direction], k),
                robust_recall=estimate_recall_difference(after, after.attacked, before.attacked, [direction], k),
                asr=estimate_asr_difference([after], [before], [direction], k),
                asr_common=_summarize_rate_difference(asr_after - asr_before, int(common_hits.sum())),
            )
        )
    return deltas

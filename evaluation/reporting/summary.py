"""The summary sentences that open a report and a model card."""

from ..results import WORST_CASE_IMAGE, WORST_CASE_ROWS, Results, Trial
from ..thresholds import describe_overlap, is_white_box_attack
from .attackers import describe_budget, select_headline_pairs
from .table import format_difference, join_directions
from .trial_pairs import TrialPair

_CHANGES = {1: "the model more robust", 0: "no significant difference to robustness", -1: "the model less robust"}
_VULNERABLE_ASR, _ROBUST_ASR = 50, 10
"""The verdict's limits on ASR@1 in percent, averaged over both directions."""


def _describe_attacker(trial: Trial) -> str:
    access = {
        "white_box": "has the weights",
        "transfer": f"has only {trial.source}",
        "replay": f"reuses examples generated on the related model {trial.source}",
    }[trial.setting]
    return f"an attacker who {access} and changes {describe_budget(trial)} ({trial.attack})"


def _format_before_after(pair: TrialPair, field: str) -> str:
    values = [
        join_directions(f"{getattr(row, field):.1f}" for row in rows if row.k == 1) for rows in pair.rows_by_trial
    ]
    if pair.before is None:
        return f"is {values[0]}"
    change = join_directions(format_difference(getattr(delta, field)) for delta in pair.deltas if delta.k == 1)
    return f"went from {values[0]} to {values[1]}, a change of {change}"


def _compute_change_sign(pair: TrialPair) -> int:
    """Return 1 if robust R@1 rose significantly in a direction and fell in none, -1 for the reverse, and else 0."""
    changes = [delta.robust_recall for delta in pair.deltas if delta.k == 1]
    return any(change.low > 0 for change in changes) - any(change.high < 0 for change in changes)


def _format_verdict(pair: TrialPair) -> str:
    """Return a predicate on the last model of `pair`, by the share of its clean hits that the attack breaks."""
    rates = [row.asr for row in pair.rows_by_trial[-1] if row.k == 1 and row.asr is not None]
    if not rates:
        return "answers no query correctly, even without an attack"
    asr = sum(rates) / len(rates)
    verdict = "vulnerable" if asr >= _VULNERABLE_ASR else "partly robust" if asr >= _ROBUST_ASR else "robust"
    return f"is {verdict}: the attacker breaks {asr:.0f}% of its correct searches"


def _format_heading(results: Results, pairs: list[TrialPair]) -> str:
    pair = pairs[0]
    if results.findings:
        gain_clause = "" if pair.before is None else ", and show no gain,"
        return f"These metrics cannot be trusted{gain_clause} until the findings below are explained."
    if not is_white_box_attack(pair.last):
        return f"Robustness is not shown: no white-box attack was run on {pair.last.model}."
    if pair.last.training_image_count:
        return f"Robustness is not shown: {describe_overlap(pair.last)}."
    is_worst_case = pair.last.attack in WORST_CASE_ROWS.values()
    verdict = _format_verdict(pair) if is_worst_case else "faced single attacks, which overestimate its robustness"
    if pair.before is None:
        return f"{pair.last.model} {verdict}."
    sign = _compute_change_sign(pair)
    change = _CHANGES[sign]
    if sign == 0 and any(_compute_change_sign(other) == 1 for other in pairs if other.last.attack == WORST_CASE_IMAGE):
        change = "the model more robust to image perturbations, but not when the text is edited too"
    return f"Hardening made {change}. The hardened model {verdict}."


def format_summary(results: Results) -> list[str]:
    """Return a verdict and its supporting sentences, about the hardened model of `results` if there is one.

    The list is empty if `results` has no trial other than variants.
    """
    if not (pairs := select_headline_pairs(results)):
        return []
    headline = pairs[0]
    return [
        _format_heading(results, pairs),
        f"Against {_describe_attacker(headline.last)}, R@1 {_format_before_after(headline, 'robust_recall')}.",
        f"Clean R@1 {_format_before_after(headline, 'clean_recall')}.",
        f"R@1 is the percentage of queries whose first result is correct, among {headline.last.counts.images} images, "
        "as image to text / text to image.",
    ]

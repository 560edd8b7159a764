"""Aggregate trials into results: metric rows, paired deltas, notes and findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from .bootstrap import compute_metric_deltas, compute_metric_rows, compute_spam_rows
from .metrics import find_paired_trial, get_comparison_key, is_hardened_from
from .results import Finding, Results, SpamTrial, Trial
from .sanity_checks import audit_trials
from .thresholds import describe_overlap


def _disambiguate_names(
    trials: Sequence[Trial], spam_trials: Sequence[SpamTrial]
) -> tuple[list[Trial], list[SpamTrial]]:
    """Append a hash prefix to a name that several models have, as `/a/model` and `/b/model` do after redaction."""
    hashes_by_name = defaultdict(set)
    for trial in trials:
        hashes_by_name[trial.model].add(trial.model_sha256)
        hashes_by_name[trial.source].add(trial.source_sha256)

    def get_label(name: str, sha256: str) -> str:
        return f"{name} ({sha256[:8]})" if len(hashes_by_name[name]) > 1 else name

    def relabel_trial(trial: Trial) -> Trial:
        model, source = get_label(trial.model, trial.model_sha256), get_label(trial.source, trial.source_sha256)
        return trial.model_copy(update={"model": model, "source": source})

    return list(map(relabel_trial, trials)), [
        trial.model_copy(update={"model": get_label(trial.model, trial.model_sha256)}) for trial in spam_trials
    ]


def _iter_notes(trial: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    if trial.training_image_count:
        yield f"{describe_overlap(trial)}, so its recall on that data is overestimated."
    if trial.merged_image_count:
        yield f"{trial.data}: {trial.merged_image_count} identical copies of images were merged."
    if trial.merged_caption_count:
        yield (
            f"{trial.data}: {trial.merged_caption_count} repeated captions were merged. "
            "A caption is a true match of every image that has it."
        )
    # The last element of a comparison key is the attack settings.
    base_trials = [
        other
        for other in trials
        if is_hardened_from(trial, other) and get_comparison_key(other)[:-1] == get_comparison_key(trial)[:-1]
    ]
    if base_trials and all(base.attack_settings != trial.attack_settings for base in base_trials):
        yield (
            f"The settings of {trial.attack} differ between {trial.model} and {base_trials[0].model}, "
            "so their trials are not paired."
        )


def aggregate_trials(
    trials: Sequence[Trial],
    notes: Sequence[str] = (),
    axis: str | None = None,
    findings: Sequence[Finding] = (),
    spam_trials: Sequence[SpamTrial] = (),
) -> Results:
    """Compute the results of `trials`, and append the derived notes and findings to `notes` and `findings`.

    `axis` marks a study, which is not audited because it varies the attack strength deliberately.
    """
    trials, spam_trials = _disambiguate_names(trials, spam_trials)
    rows, deltas, all_notes = [], [], list(notes)
    for trial in trials:
        paired_trial = find_paired_trial(trial, trials)
        rows += compute_metric_rows(trial, paired_trial)
        if paired_trial and trial.stage == "after":
            deltas += compute_metric_deltas(paired_trial, trial)
        all_notes += _iter_notes(trial, trials)
    return Results(
        notes=list(dict.fromkeys(all_notes)),
        axis=axis,
        findings=list(dict.fromkeys([*findings, *([] if axis else audit_trials(trials))])),
        rows=rows,
        changes=deltas,
        trials=trials,
        spam_trials=spam_trials,
        spam_rows=[row for trial in spam_trials for row in compute_spam_rows(trial)],
    )

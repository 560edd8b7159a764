import json
import shutil

from vlarmor.evaluation import Results, aggregate_trials
from vlarmor.evaluation.reporting.comparison import compare_runs
from vlarmor.workflow import evaluate


def test_run_without_training_has_rows_for_extra_budgets_and_corruptions(run_directory):
    results = Results.read(run_directory)
    assert not (run_directory / "model").exists() and {trial.stage for trial in results.trials} == {"before"}
    rows = {(row.attack, row.variant): row for row in results.rows if (row.direction, row.k) == ("ir", 1)}
    assert rows["worst-case-image", "eps 2/255"].robust_recall > rows["worst-case-image", None].robust_recall
    assert rows["margin-tr", "JPEG 30"].clean_recall < rows["margin-tr", None].clean_recall
    assert ("pgd", "resized by 0.5") in rows
    assert all(row.robust_recall_low <= row.robust_recall <= row.robust_recall_high for row in results.rows)


def test_trials_with_different_attack_settings_are_not_paired(lineage_specs, generate_margin_shards, tmp_path):
    base, hardened, _ = lineage_specs

    def run_trial(spec, name, **overrides):
        return evaluate(spec, generate_margin_shards(spec, tmp_path / name, **overrides)).trials[0]

    before, weaker = run_trial(base, "before"), run_trial(hardened, "weaker", steps=1)
    equivalent = run_trial(hardened, "equivalent", seed=1, batch_size=3)
    unpaired = aggregate_trials([before, weaker])
    assert aggregate_trials([before, equivalent]).changes and not unpaired.changes
    assert any("not paired" in note for note in unpaired.notes)
    (*_, attack_table), notes = compare_runs({"a": aggregate_trials([before]), "b": aggregate_trials([weaker])})
    assert attack_table.rows[1][2] == "not paired" and "attack settings" in notes[-1]


def test_models_with_equal_directory_name_get_distinct_labels(get_model_spec, shards, tmp_path):
    specs = [
        shutil.copytree(get_model_spec(name).removeprefix("hf:"), tmp_path / name / "model")
        for name in ("clip", "siglip")
    ]
    results = evaluate(specs, shards)
    assert len({row.model for row in results.rows}) == 2 and str(tmp_path) not in json.dumps(results.model_dump())

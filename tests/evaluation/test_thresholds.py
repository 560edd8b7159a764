from vlarmor.evaluation import aggregate_trials
from vlarmor.evaluation.reporting.summary import format_summary
from vlarmor.evaluation.thresholds import find_threshold_violations
from vlarmor.workflow import evaluate


def test_thresholds_apply_to_hardened_model_and_reject_replay_only_results(make_hardening_results):
    results, thresholds = make_hardening_results(1, 12), [(75, 93), (76, 93), (76, 94), (None, None)]
    assert [len(find_threshold_violations(results, robust, clean)) for robust, clean in thresholds] == [0, 1, 2, 0]
    assert "unknown" in find_threshold_violations(make_hardening_results(1, 12, "replay"), 10, None)[0]


def test_thresholds_require_white_box_attack_on_unseen_images(lineage_specs, generate_margin_shards, clip, tmp_path):
    hardened = lineage_specs[2]
    white_box = evaluate(hardened, generate_margin_shards(hardened, tmp_path / "white-box"))
    transfer = evaluate(hardened, generate_margin_shards(clip, tmp_path / "transfer"))
    assert find_threshold_violations(white_box, 0, 0) == []
    assert "No white-box attack was run" in find_threshold_violations(transfer, 0, None)[0]
    assert find_threshold_violations(transfer, None, 0) == []
    for count, message in ((1, "trained on 1 of the 24"), (None, "measure again")):
        results = aggregate_trials([white_box.trials[0].model_copy(update={"training_image_count": count})])
        assert message in find_threshold_violations(results, 0, None)[0]
        assert ("Robustness is not shown" in format_summary(results)[0]) == bool(count)

import pytest

from vlarmor.evaluation.reporting.comparison import compare_runs
from vlarmor.evaluation.results import TrainingHistory
from vlarmor.runtime.errors import VlarmorError


def test_compare_runs_uses_shared_base_model_as_baseline(make_hardening_results):
    training = TrainingHistory(method="fare", seconds=90, losses=[], validation=[])
    first_run = make_hardening_results(1, 5).model_copy(update={"training": training})
    (overview_table, _, attack_table), _ = compare_runs({"a": first_run, "b": make_hardening_results(1, 9)})
    assert [(row[0], row[2][:4], row[3]) for row in overview_table.rows] == [
        ("before", "6.2 ", ""),
        ("a (fare)", "31.2", "1.5"),
        ("b (after)", "56.2", ""),
    ]
    assert attack_table.rows[2][2].startswith("+50.0")


def test_compare_runs_rejects_different_budgets_or_galleries(make_hardening_results):
    first_run = make_hardening_results(1, 5)
    threat_model = first_run.trials[0].threat_model.model_copy(update={"eps": 8 / 255})
    cases = [({"threat_model": threat_model}, "budgets.*6/255.*8/255"), ({"data_sha256": "x"}, "galleries")]
    for overrides, message in cases:
        with pytest.raises(VlarmorError, match=message):
            compare_runs({"a": first_run, "b": make_hardening_results(1, 5, **overrides)})

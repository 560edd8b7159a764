import pytest

from vlarmor.evaluation.reporting.summary import format_summary


@pytest.mark.parametrize(
    ("robust_count_before", "robust_count_after", "setting", "expected_heading"),
    [
        (1, 12, "white_box", "more robust"),
        (12, 1, "white_box", "less robust"),
        (5, 6, "white_box", "no significant difference"),
        (1, 12, "replay", "Robustness is not shown"),
    ],
)
def test_format_summary_claims_only_significant_white_box_changes(
    make_hardening_results, robust_count_before, robust_count_after, setting, expected_heading
):
    sentences = format_summary(make_hardening_results(robust_count_before, robust_count_after, setting))
    assert expected_heading in sentences[0]
    assert "6/255 and any 1 word" in sentences[1] and "Clean R@1 went from 93.8" in sentences[2]

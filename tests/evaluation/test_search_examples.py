from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from vlarmor.evaluation import Results
from vlarmor.evaluation.metrics import classify_queries
from vlarmor.evaluation.search_examples import allocate_proportionally


@given(st.lists(st.integers(1, 500), min_size=1, max_size=5), st.integers(0, 20))
def test_allocation_is_within_one_of_each_quota(counts, total):
    shares, total = allocate_proportionally(counts, total), min(total, sum(counts))
    assert sum(shares) == total
    assert all(abs(share - total * count / sum(counts)) < 1 for share, count in zip(shares, counts, strict=True))


def test_classify_queries_separates_repairs_from_failures(make_hardening_results):
    counts = [
        {outcome: len(indices) for outcome, indices in classify_queries(make_hardening_results(*hits).trials).items()}
        for hits in ((2, 12), (5, 4))
    ]
    assert counts[0] == {"repaired": 10, "broken": 3, "robust": 2, "clean_miss": 1}
    assert counts[1] == {"broken": 10, "regressed": 1, "robust": 4, "clean_miss": 1}


def test_examples_agree_with_headline_row(run_directory):
    searches = Results.read(run_directory).searches
    expected = allocate_proportionally(list(searches.outcome_counts.values()), 4)
    shown = Counter(example.outcome for example in searches.examples)
    assert searches.attack == "worst-case-joint" and [shown[name] for name in searches.outcome_counts] == expected
    for example in searches.examples:
        assert (example.panels[-1].rank == 0) == (example.outcome == "robust")
        assert all(len(panel.top) == 5 and {*panel.top} <= {*searches.thumbnails} for panel in example.panels)

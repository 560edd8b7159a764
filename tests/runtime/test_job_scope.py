from itertools import count
from unittest.mock import Mock

import pytest

from vlarmor.runtime.job_scope import call_once_per_job, open_job_scope


@pytest.fixture
def counter():
    """A function that returns 0, 1, 2, ... on successive calls, whatever its arguments."""
    return Mock(side_effect=count())


def test_call_once_per_job_does_not_cache_outside_scope(counter):
    assert [call_once_per_job(counter), call_once_per_job(counter)] == [0, 1]


def test_call_once_per_job_caches_by_function_and_arguments(counter):
    with open_job_scope():
        assert [call_once_per_job(counter, argument) for argument in "abab"] == [0, 1, 0, 1]
        assert call_once_per_job(str.upper, "a") == "A"


def test_call_once_per_job_caches_none_but_not_exceptions():
    function = Mock(side_effect=[ValueError, None])
    with open_job_scope():
        with pytest.raises(ValueError):
            call_once_per_job(function)
        assert [call_once_per_job(function), call_once_per_job(function)] == [None, None]
    assert function.call_count == 2


def test_open_job_scope_discards_results_after_exception(counter):
    with pytest.raises(RuntimeError), open_job_scope():
        call_once_per_job(counter)
        raise RuntimeError
    assert call_once_per_job(counter) == 1


def test_nested_job_scope_starts_empty_and_restores_outer_results(counter):
    with open_job_scope():
        assert call_once_per_job(counter) == 0
        with open_job_scope():
            assert call_once_per_job(counter) == 1
        assert call_once_per_job(counter) == 0


def test_open_job_scope_as_decorator_opens_new_scope_per_call(counter):
    @open_job_scope()
    def run_job():
        return call_once_per_job(counter), call_once_per_job(counter)

    assert [run_job(), run_job()] == [(0, 0), (1, 1)]

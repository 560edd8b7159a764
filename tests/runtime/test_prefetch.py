import threading
from itertools import count

import pytest

from vlarmor.runtime.prefetch import prefetch_map


def test_prefetch_map_preserves_order_when_later_items_finish_first():
    later_item_finished = threading.Event()

    def process_item(item):
        if item == 0:
            assert later_item_finished.wait(timeout=10)
        else:
            later_item_finished.set()
        return item

    assert list(prefetch_map(process_item, range(5), thread_count=2)) == [0, 1, 2, 3, 4]


def test_prefetch_map_reads_only_depth_items_ahead_in_calling_thread():
    reader_threads = []

    def iter_items():
        for item in count():
            reader_threads.append(threading.current_thread())
            yield item

    assert next(prefetch_map(str, iter_items(), depth=3)) == "0"
    assert reader_threads == [threading.current_thread()] * 4


def test_prefetch_map_raises_error_at_position_of_failed_item():
    results = prefetch_map(lambda item: 1 / item, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)

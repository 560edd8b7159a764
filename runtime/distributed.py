"""Distributed state, and collectives that divide work between ranks."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar, cast

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from .accelerate_options import check_process_count
from .devices import get_default_device
from .errors import VlarmorError

T = TypeVar("T")
_is_single_process = ContextVar("is_single_process", default=False)


def get_distributed_state() -> PartialState:
    """Return Accelerate's distributed state, initializing the process group on the first call.

    Raises VlarmorError if the number of processes differs from `WORLD_SIZE`, or `--num_processes` was ignored.
    """
    # Without `cpu`, every process on a host with no GPU initializes as rank 0. The timeout is long because a rank
    # may wait in a collective while another generates its last shard.
    state = PartialState(cpu=get_default_device().type == "cpu", timeout=timedelta(days=1))
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if state.num_processes != world_size:
        raise VlarmorError(f"{world_size} processes were launched, but Accelerate joined {state.num_processes} of them")
    check_process_count(world_size)
    return state


@contextmanager
def single_process_scope() -> Iterator[None]:
    """Disable this module's collectives inside a block that other ranks may not enter. This rank does all the work."""
    token = _is_single_process.set(True)
    try:
        yield
    finally:
        _is_single_process.reset(token)


def run_on_main_process(function: Callable[[], T]) -> T:
    """Wait for all ranks, call `function` on rank 0, and broadcast its picklable result to every rank."""
    if _is_single_process.get():
        return function()
    state = get_distributed_state()
    state.wait_for_everyone()
    with single_process_scope():
        result = function() if state.is_main_process else None
    return cast(T, broadcast_object_list([result])[0])


def map_across_ranks(item_count: int, function: Callable[[range], Iterable[T]]) -> list[T]:
    """Call `function` on each rank's contiguous slice of `range(item_count)`, and return all results in order.

    Every rank must call this, except inside `single_process_scope`, and every rank receives the complete list.
    """
    if _is_single_process.get():
        return list(function(range(item_count)))
    state = get_distributed_state()
    start, stop = (item_count * rank // state.num_processes for rank in (state.process_index, state.process_index + 1))
    with single_process_scope():
        local_results = list(function(range(start, stop)))
    return gather_object(local_results)

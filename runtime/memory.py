"""Allocator tuning and peak memory measurement."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SAMPLE_INTERVAL_SECONDS = 0.05
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the OS, which causes page faults on the next allocation."""
    if _glibc is not None:
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            _glibc.mallopt(parameter, 1 << 30)


@contextmanager
def track_peak_rss() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the peak resident set size in bytes since entry, sampled every 50 ms."""
    if _glibc is not None:
        _glibc.malloc_trim(0)  # Exclude memory that was freed before the block.
    process, stop_event, peak_bytes = psutil.Process(), Event(), 0

    def sample_peak() -> int:
        nonlocal peak_bytes
        rss_bytes = process.memory_info().rss
        peak_bytes = max(peak_bytes, rss_bytes)
        return peak_bytes

    def sample_until_stopped() -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            sample_peak()

    Thread(target=sample_until_stopped, daemon=True).start()
    try:
        yield sample_peak
    finally:
        stop_event.set()

"""Shared infrastructure: devices, distributed execution, storage, caching, locks, logging and errors."""

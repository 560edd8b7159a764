"""Modules that the benchmark commands share. None of them is a command."""

"""Projected gradient ascent on pixels, and its input transforms."""

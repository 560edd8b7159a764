"""The embedded pool, and negatives mined from it."""

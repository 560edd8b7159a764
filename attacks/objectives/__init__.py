"""Objectives that attacks maximize. Each returns one value per sample."""

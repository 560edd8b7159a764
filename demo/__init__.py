"""The embedded data set and the compact demo models."""

"""Readers for the file formats and directory layouts of image-caption data sets."""

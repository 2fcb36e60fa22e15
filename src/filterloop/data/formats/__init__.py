"""Converts a file's rows to samples."""

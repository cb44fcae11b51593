"""Scoring, validation and comparison of synthetic scans against acquired ones."""

"""Utilities without imaging logic: threads, progress, optional dependencies, hashing and schemas."""

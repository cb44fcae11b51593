"""Readers and writers for volumes, tables and BIDS metadata."""

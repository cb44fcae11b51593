"""Watermarking and verification of synthetic scans."""

"""Figures, text tables and HTML reports."""

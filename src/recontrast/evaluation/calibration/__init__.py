"""Fitting of a site calibration to exams with several acquired contrasts."""

"""Synthesis of missing contrasts for one subject or a cohort."""

"""Spatial and intensity transforms of volumes."""

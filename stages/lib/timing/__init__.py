"""Timing an artifact beside its float source."""

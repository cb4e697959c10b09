"""Scoring an artifact beside its float source, for any target and any task."""

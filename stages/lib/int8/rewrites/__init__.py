"""Passes over the float graph. Each keeps its outputs, and renames any tensor whose values it changes."""

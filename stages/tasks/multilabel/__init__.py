"""The output is an independent score for each tag."""

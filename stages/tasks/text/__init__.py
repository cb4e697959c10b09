"""The output is a line of text, as scores for each step."""

"""The outputs are one score for each class."""

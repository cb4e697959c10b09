"""The output is a picture."""

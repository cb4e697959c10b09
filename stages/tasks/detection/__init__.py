"""The outputs are boxes, each with a class and a score."""

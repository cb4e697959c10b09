"""The outputs are boxes, each with a class, a score and a mask."""

"""What every target shares on the way to a saved file: the comparison of outputs, and the proof built on it."""

"""What every target shares on the way to a saved file: the proof, the report of unsupported nodes, and timing."""

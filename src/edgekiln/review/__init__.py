"""What `edgekiln check` and the end of a build say: verdicts, call-outs, and whether the scores are current."""

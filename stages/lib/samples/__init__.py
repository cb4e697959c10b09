"""From files to a model's inputs: the one loader that every stage uses."""

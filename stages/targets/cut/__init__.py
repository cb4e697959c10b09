"""The `cut` stage: a float body, with its head and tail."""

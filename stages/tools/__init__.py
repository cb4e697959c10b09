"""Programs that a command of the host runs. DVC does not run them, and they build nothing."""

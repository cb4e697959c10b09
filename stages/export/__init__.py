"""An export: a folder that holds an artifact, describes it, and runs it with no edgekiln."""

"""`edgekiln export`: a folder that runs an artifact with no edgekiln."""

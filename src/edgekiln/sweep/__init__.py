"""`edgekiln sweep`: builds every combination of some settings beside the project, and chooses among them."""

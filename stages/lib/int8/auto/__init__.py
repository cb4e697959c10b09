"""The default recipe: which nodes run in integers, on what grids, and with what weights."""

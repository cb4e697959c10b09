"""Code that the stages, targets and tasks share. It names no target and no task."""

"""What the host reads: settings, metrics, stages, targets and tasks. It needs only the standard library."""

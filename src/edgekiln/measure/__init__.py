"""`edgekiln measure`: runs an export on a device, and records what it finds as metrics."""

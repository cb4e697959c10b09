"""Whether each target may ship. It reads metrics/ and params.yaml's gates, and needs only the standard library."""

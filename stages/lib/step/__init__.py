"""What a running step uses: its job, files, the console, provenance and the predictor."""

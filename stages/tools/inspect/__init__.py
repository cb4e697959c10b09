"""What `edgekiln inspect` and `edgekiln init` read off a model. It runs in a toolchain but is not in dvc.yaml."""

"""One folder for each kind of artifact. A folder's name is its section in params.yaml."""

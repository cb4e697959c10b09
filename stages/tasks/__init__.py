"""One folder for each meaning of a model's outputs. A folder's name is its `task.type` in params.yaml."""

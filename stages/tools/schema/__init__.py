"""Files that are generated from the declarations: the JSON Schema, docs/params.md and dvc.yaml."""

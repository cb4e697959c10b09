"""The default INT8 recipe: its results beside its peers', and the measurements that its constants come from."""

"""The readers of label files, and how labels are matched with images and classes. A task's `labels` calls these."""

"""Reading label files, and matching them with images and classes. Each task reads its own formats with these."""

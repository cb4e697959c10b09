"""Mends what the measurements in `harm` find: by rescaling where that works, else by keeping nodes in float."""

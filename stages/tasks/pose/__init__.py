"""The outputs are keypoints: of every object in the image, or of the one object that fills it."""

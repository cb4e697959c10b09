"""The part of an export that runs on the device. It may import numpy, Pillow, OpenCV and the artifact's runtime."""

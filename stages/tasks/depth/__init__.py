"""The output gives each pixel a distance."""

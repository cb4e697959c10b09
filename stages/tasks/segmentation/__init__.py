"""The output gives each pixel a class."""

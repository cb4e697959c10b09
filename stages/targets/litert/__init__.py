"""LiteRT files, written directly through LiteRT's schema, and compiled for Arm Ethos-U by Vela."""

"""Runs MIL, the language of Core ML's programs, where there is no Core ML."""

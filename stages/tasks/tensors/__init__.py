"""The outputs are compared as plain numbers."""

"""The ordered staging map."""

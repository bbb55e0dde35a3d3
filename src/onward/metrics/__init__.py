"""Logged values: their means, their file and their display."""

"""Configs: files, the command line, references, secrets, and building what they name."""

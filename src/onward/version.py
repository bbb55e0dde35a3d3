"""The version of the package, and of the format in which it stores a run."""

__version__ = "0.1.0"
FORMAT = 2

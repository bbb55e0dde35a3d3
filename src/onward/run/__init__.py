"""`start`, `Run`, `Step` and evaluation, and how a run is resumed and ended."""

"""`Run`, `Step` and evaluation: wiring and the commit point."""

"""The checks that a run makes of its script. `checker.py` says when each one runs."""

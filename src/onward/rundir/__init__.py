"""The run folder: which one a run takes, what is in it, and who may write to it."""

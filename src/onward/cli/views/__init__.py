"""The commands that read runs. They import no framework."""

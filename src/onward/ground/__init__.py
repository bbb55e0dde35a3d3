"""Errors, configs, order, schedules and the run folder. Nothing here knows a framework."""

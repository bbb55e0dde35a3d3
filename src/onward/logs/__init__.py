"""Text logs: the console, the log files, and their upload to a URL."""

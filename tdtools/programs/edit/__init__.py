"""Changes values of tasks in a copy of a file."""

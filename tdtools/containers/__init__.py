"""The kinds of file that hold task streams. Each has a module with a `read` function."""

"""Times models on a Mac."""

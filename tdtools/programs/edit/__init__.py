"""Makes copies of a program, with other values or without its weights."""

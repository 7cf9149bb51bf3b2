"""One module per command, named as the command is. Its `run` function is the command."""

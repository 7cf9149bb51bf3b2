"""The views of one program: `info`, `tasks` and `dump`."""

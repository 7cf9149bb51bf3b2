"""The wire formats, as Construct structs that parse and build."""

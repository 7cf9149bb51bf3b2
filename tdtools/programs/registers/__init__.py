"""Register maps: schemas/*.toml as objects and Construct bit structs."""

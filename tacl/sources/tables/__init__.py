"""Delta and SQL tables as sources. Their rows have no place in a file, so they are known by their hashes."""

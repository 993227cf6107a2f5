"""Delta and SQL tables as sources. Their rows have no fixed offset in a file, so rows are identified by hashes."""

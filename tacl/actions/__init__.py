"""What a person can read and do on a pool, each written once for the command line, the client and the HTTP API."""

from projects import project  # noqa: F401

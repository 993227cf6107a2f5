"""The pause before something that keeps failing is tried again."""


def backoff_s(failures: int, first_s: float, longest_s: float, factor: float = 2.0) -> float:
    """The pause after `failures` failures in a row: `first_s` after one, times `factor` for each further one."""
    # The exponent's limit keeps a float from overflowing after weeks of failures.
    return min(first_s * factor ** min(max(failures - 1, 0), 100), longest_s)

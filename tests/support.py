"""What tests of several parts share."""

import time


def eventually(probe, timeout_s=90):
    """Return the probe's first true answer. The time-out only ends a test that has hung."""
    give_up = time.monotonic() + timeout_s
    while not (answer := probe()):
        assert time.monotonic() < give_up, f"{getattr(probe, '__name__', probe)} never came true"
        time.sleep(0.02)
    return answer

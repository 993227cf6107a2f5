"""What tests of several parts share."""

import time


def eventually(probe, timeout_s=90):
    """Return the probe's first true answer. The time-out only ends a test that has hung."""
    give_up = (asked := time.monotonic()) + timeout_s
    while not (answer := probe()):
        assert time.monotonic() < give_up, f"{getattr(probe, '__name__', probe)} never came true"
        # A probe that starts a process would otherwise take the core from what it waits for.
        time.sleep(min(max(time.monotonic() - asked, 0.02), 0.5))
        asked = time.monotonic()
    return answer

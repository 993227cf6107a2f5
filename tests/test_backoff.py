from hypothesis import given
from hypothesis import strategies as st

from tacl.core.backoff import backoff_s


def test_the_pause_doubles_from_the_first_to_the_longest():
    assert [backoff_s(failures, 5, 30) for failures in range(1, 6)] == [5, 10, 20, 30, 30]


@given(st.integers(0, 10**12), st.floats(0.001, 100), st.floats(1, 4))
def test_the_pause_never_shrinks_or_overflows(failures, first_s, factor):
    assert (
        first_s <= backoff_s(failures, first_s, 3600, factor) <= backoff_s(failures + 1, first_s, 3600, factor) <= 3600
    )

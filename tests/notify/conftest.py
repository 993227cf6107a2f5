from contextlib import closing

import pytest

from targets import Webhook


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server

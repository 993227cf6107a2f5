import pytest

from tacl.planner import penalties, warm_up


@pytest.fixture(autouse=True, scope="package")
def _compiled():
    warm_up()


@pytest.fixture
def bare_objective(monkeypatch):
    """Without the charge for each leg, the search minimises just energy and lateness."""
    monkeypatch.setattr(penalties, "LEG_SHARE", 0.0)

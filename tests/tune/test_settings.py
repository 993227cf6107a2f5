import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacl.config import load
from tacl.config.model import ModelConfig
from tacl.config.tune import Range, TuneConfig
from tacl.core.domain import Energy
from tacl.errors import TaclError
from tacl_ops.tuner.journal import Goal, SearchJournal, SearchSubject, TrialRecord
from tacl_ops.tuner.result import alternatives, result_of, summary
from tacl_ops.tuner.trials import tune_of


@given(
    st.integers(1, 10**9), st.integers(1, 10**9), st.booleans(), st.integers(2, 255), st.sampled_from([1, 1e-9, 0.1])
)
def test_a_range_has_both_ends_and_rises(low, more, log, steps, unit):
    values = Range(low=low * unit, high=(low + more) * unit, log=log, steps=steps).values()
    assert (values[0], values[-1]) == (low * unit, (low + more) * unit) and len(values) <= steps
    assert list(values) == sorted(set(values)) and {type(value) for value in values} == {type(unit)}
    assert unit == 1 or len(values) == steps


def test_a_range_has_short_values():
    assert Range(low=1e-4, high=0.1, log=True, steps=4).values() == (1e-4, 1e-3, 1e-2, 0.1)
    assert Range(low=-1, high=1.0, steps=5).values() == (-1, -0.5, 0, 0.5, 1)
    assert Range(low=1, high=6).values() == (1, 2, 3, 4, 5, 6)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("", "has nothing to tune"),
        ("tune = { space = { a = [1] } }", '"maximize" or "minimize"'),
        ('tune = { maximize = "x", space = {} }', "1 to 64 settings"),
        ('tune = { maximize = "x", space = { a = [] } }', "space.a = []"),
        ('tune = { maximize = "x", space = { a = [nan] } }', "space.a = [nan]"),
        ('tune = { maximize = "x", space = { a = 3 } }', "space.a = 3"),
        ('tune = { maximize = "x", space = { a = { low = 2, high = 1 } } }', "space.a: low = 2 must be less"),
        ('tune = { maximize = "x", space = { a = { low = 0, high = 1, log = true } } }', "more than 0"),
        ('tune = { maximize = "x", space = { a = { min = 0, max = 1 } } }', "a range is { low"),
        ('tune = { maximize = "x", space = { a = [1] }, reach = inf }', "finite"),
        ('tune = { maximize = "x", space = { a = [1] }, crossover = [["b"]] }', "must name each of a"),
        ('epochs = 3\ntune = { maximize = "x", space = { epochs = [0.5] } }', "whole numbers"),
    ],
)
def test_a_bad_table_is_named(tmp_path, table, words):
    (tmp_path / "tacl.toml").write_text(f"[models.m]\n{table}")
    with pytest.raises(TaclError, match=re.escape(words)):
        tune_of(load(tmp_path / "tacl.toml"), "m")


def found(trials, reach=None, **model):
    tune = TuneConfig(minimize="loss", reach=reach, space={"a": [1, 2, 3], "epochs": [5, 9]})
    model = ModelConfig(tune=tune, **model)
    entries = [TrialRecord("r", params, "finished", loss, Energy(0, joules), joules) for params, loss, joules in trials]
    journal = SearchJournal("s", SearchSubject.of(model, tune), 0, "cpu", entries)
    return result_of("my.model", model, journal, Goal.of(tune, journal))


TRIALS = [({}, 0.3, 100), ({"a": 1}, 0.1, 200), ({"a": 2}, 0.3, 40), ({"a": 3}, 0.4, 10)]


@pytest.mark.parametrize(
    ("reach", "best", "updates", "words"),
    [
        (None, {"a": 1}, None, "no less energy"),
        ("current", {"a": 2}, 6, "60% less energy, so the search has paid for itself after 6 updates"),
        (0.5, {"a": 3}, 4, "350 J (estimated)"),
        (0.01, None, None, "No trial reached loss 0.01"),
    ],
)
def test_the_goal_picks_the_winner(reach, best, updates, words):
    result = found(TRIALS, reach)
    assert (result.best, result.pays_back_after_updates) == (best, updates)
    assert words in summary(result)


def test_the_trade_offs_beside_the_winner_are_listed():
    assert [each.params for each in alternatives(found(TRIALS))] == [{"a": 2}, {"a": 3}]
    assert "for more energy:\n  loss 0.1 for 200 J: a = 1\n\n" in summary(found(TRIALS, "current"))


def test_the_lines_to_paste_keep_the_other_params():
    params = {"a": 1, "odd key": 'say "é"\n', "nested": {"on": True, "list": [1e-9, "x"]}}
    result = found([({}, 2, 1), ({"epochs": 5}, 1, 1)], params=params, epochs=9)
    assert result.best == {"a": 1, "epochs": 5}
    assert tomllib.loads(result.toml) == {"models": {"my.model": {"epochs": 5, "params": params | {"epochs": 5}}}}

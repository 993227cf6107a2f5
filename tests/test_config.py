from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacl.config import Reloader, load
from tacl.config.model import Trigger
from tacl.core.units import Bytes, Seconds, show_duration
from tacl.errors import TaclError

GOOD = '[models.m]\ndata = "data"\ncommand = "true"\ntrain_on = "new"\n'


def written(folder, text, name="tacl.toml"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (GOOD + 'withn = "5m"', 'models.m: unknown key "withn"; did you mean "within"?'),
        (GOOD + 'within = "soon"', "models.m.within: 'soon' is not a duration"),
        (GOOD + "trigger = { row = 5 }", 'models.m.trigger: unknown key "row"; did you mean "rows"?'),
        (GOOD + "trigger = { rows = 0 }", "models.m.trigger.rows: expected a whole number >= 1, not 0"),
        (GOOD + 'epochs = "20"', "models.m.epochs: expected a whole number, not '20'"),
        (GOOD + 'device = "tpu"', "models.m.device: 'tpu' is not one of 'any', 'cpu', 'gpu'"),
        (GOOD.replace('train_on = "new"', ""), 'models.m: "train_on" is missing'),
        (GOOD.replace('"new"', '"latest"'), "train_on = 'latest' is not understood"),
        (GOOD.replace("models.m", 'models."../m"'), "'../m' cannot be a model's name"),
        (GOOD.replace("models.m", "model.m"), 'did you mean "models"?'),
        (GOOD + GOOD.replace(".m", ".M"), 'model "M" is already defined'),
        (GOOD + 'within = "5m"\nWithin = "9m"', 'unknown key "Within"'),
        *((GOOD + f'{key} = "0s"', f'"{key}" must be more than 0') for key in ("timeout", "stall", "poll", "within")),
        (GOOD.replace('"new"', '"0d"'), "a window that holds nothing"),
        (GOOD.replace('"true"', '" "'), '"command" is blank'),
        (GOOD + 'env = { "A=B" = "c" }', "'A=B' cannot be set"),
        (GOOD + 'gate = { metric = "x", at_least = 2, at_most = 1 }', "no candidate could pass"),
        (GOOD + 'gate = { metric = "x", at_least = nan }', '"at_least" must be a number'),
        (GOOD + 'trigger.quality = { metric = "x", below = 2, above = 1 }', "every report would fire it"),
        (GOOD + 'trigger.cron = "*/90 * * * *"', "*/90 steps by more than 60 minutes"),
        (GOOD + 'trigger.cron = "0 3,*/36 * * *"', "more than 24 hours"),
        (GOOD + 'trigger.cron = "0 0 */45 * *"', "more than 31 days"),
        ('worker.address = "0.0.0.0:29500"', "means every interface"),
        (GOOD + "within = 30m", "line 5"),
        (GOOD.replace('"data"', '"models/m/data"'), "models.m.data: tacl keeps its own files in"),
        ('store = "data"\n' + GOOD, "models.m.data: tacl keeps its own files in"),
        ('[scheduler]\nlisten = "9465"', "scheduler: listen = '9465' is not an address"),
        ("a = " + "[" * 10_000, "tacl.toml"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    with pytest.raises(TaclError) as error:
        load(written(tmp_path, text))
    assert said in str(error.value) and str(tmp_path) in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        GOOD + 'env = { TOKEN = "hunter2", THREADS = 4 }',
        GOOD + 'env = "TOKEN=hunter2"',
        GOOD + 'on_publish = ["deploy", "--token", "hunter2", 4]',
        'redis = ["redis://:hunter2@host"]',
    ],
)
def test_a_mistake_shows_no_secret(tmp_path, text):
    with pytest.raises(TaclError, match="expected") as error:
        load(written(tmp_path, text))
    assert "hunter2" not in str(error.value)


def test_a_file_saved_by_windows_reads_the_same(tmp_path):
    assert load(written(tmp_path, "\ufeff" + GOOD.replace("\n", "\r\n"))) == load(written(tmp_path, GOOD))


def test_a_teams_paths_start_at_its_own_file(tmp_path):
    written(tmp_path, GOOD, "teams/one.toml")
    model = load(written(tmp_path, 'include = ["teams/*.toml"]')).models["m"]
    assert (model.data, model.workdir) == (str(tmp_path / "teams/data"), str(tmp_path / "teams"))


def test_an_edit_is_followed_and_a_bad_one_keeps_the_old_config(tmp_path):
    reloader = Reloader(load(written(tmp_path, GOOD)))
    written(tmp_path, GOOD + 'within = "5m"')
    assert [reloader.poll() for _ in range(3)] == [False, True, False]
    for bad in (GOOD + "within = ", "", 'store = "elsewhere"\n' + GOOD):
        written(tmp_path, bad)
        assert not reloader.poll()
        with pytest.raises(TaclError):
            reloader.poll()
        assert not reloader.poll() and reloader.config.models["m"].within == 300


@pytest.mark.parametrize("typed", ["90m", "1h30m", "1H 30 min", " 1.5 hours ", 5400, "5400"])
def test_durations_as_people_type_them(typed):
    assert Seconds(typed) == 5400


@pytest.mark.parametrize("typed", ["", "1,5h", "-1h", "1h30", "1 month", True, float("nan"), "9" * 100 + "s"])
def test_what_is_no_duration(typed):
    with pytest.raises(ValueError, match="is not a duration"):
        Seconds(typed)


def test_sizes():
    assert [Bytes(typed) for typed in ("2 GiB", "500MB", 7)] == [2**31, 5 * 10**8, 7]


@given(st.floats(1, 1e8))
def test_a_shown_duration_can_be_typed_back(seconds):
    assert Seconds(show_duration(seconds)) == pytest.approx(seconds, rel=0.06)


def test_keys_and_choices_may_be_in_any_case_and_names_keep_theirs(tmp_path):
    text = '[{}.Demand]\n{} = "Data"\ntrain_on = "{}"\ndevice = "{}"\ntrigger = {{ {} = 5 }}\nenv = {{ Rows = "GPU" }}'
    typed = load(
        written(tmp_path, "\ufeff" + text.format("Models", "DATA", "New", "GPU", "Rows").replace("\n", "\r\n"))
    )
    assert typed == load(written(tmp_path, text.format("models", "data", "new", "gpu", "rows")))
    assert (typed.model("Demand").env, typed.model("Demand").data) == ({"Rows": "GPU"}, str(tmp_path / "Data"))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 5), ("utf-16", 1)])
def test_another_encoding_is_refused_with_its_line(tmp_path, encoding, line):
    (tmp_path / "tacl.toml").write_text(GOOD + "# Prévisions", encoding)
    with pytest.raises(TaclError, match=f"line {line}: TOML must be in UTF-8"):
        load(tmp_path / "tacl.toml")


@pytest.mark.parametrize("cron", ["30 2 * * *", "*/20 * * * *", "15 1-3 * * *", "45 */2 * * *", "*/15 1,2 * * *"])
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Berlin", "2025-10-26T01:00Z"),
        ("Europe/Berlin", "2025-03-30T01:00Z"),
        ("America/New_York", "2025-11-02T06:00Z"),
        ("Australia/Lord_Howe", "2025-04-05T15:00Z"),
    ],
)
def test_the_next_time_of_a_schedule_is_in_the_future_while_clocks_change(cron, zone, change):
    trigger, change_s = Trigger(cron=cron, timezone=zone), datetime.fromisoformat(change).timestamp()
    for now_s in range(int(change_s) - 7200, int(change_s) + 7200, 150):
        assert now_s < trigger.next_tick_s(now_s) <= now_s + 25 * 3600


@pytest.mark.parametrize("mistake", [GOOD + "withn = 5", "[models.m", None])
def test_a_mistake_in_an_included_file_affects_only_that_file(tmp_path, mistake):
    file, other = written(tmp_path, GOOD, "one.toml"), GOOD.replace(".m]", ".other]")
    written(tmp_path, other, "two.toml")
    reloader = Reloader(load(path := written(tmp_path, 'include = ["one.toml", "t*o.toml"]')))
    file.unlink() if mistake is None else file.write_text(mistake)
    written(tmp_path, other + 'within = "5m"', "two.toml")
    assert [reloader.poll() for _ in range(2)] == [False, True]
    assert (reloader.config.model("m").command, reloader.config.model("other").within) == ("true", 300)
    assert list(load(path).models) == ["other"] and list(reloader.config.errors) == [file]
    with pytest.raises(TaclError, match=r"one\.toml"):
        load(path).model("m")


def test_no_team_takes_over_a_model_by_using_its_name(tmp_path):
    written(tmp_path, GOOD, "teams/b.toml")
    reloader = Reloader(load(path := written(tmp_path, 'include = ["teams/*.toml"]')))
    written(tmp_path, GOOD.replace("true", "false"), "teams/a.toml")
    assert [reloader.poll() for _ in range(2)] == [False, True]
    assert reloader.config.model("m").command == "true" and not load(path).models
    assert "already defined" in reloader.config.mistakes[0]

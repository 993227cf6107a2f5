import json

import pytest


def examined(tacl, tmp_path, text):
    (tmp_path / "tacl.toml").write_text(text)
    code, out, _ = tacl("doctor", "--json", "--config", tmp_path / "tacl.toml")
    return code, [check for check in json.loads(out) if check["result"] == "failed"], json.loads(out)


def test_a_new_project_is_sound_and_is_left_as_it_was(tacl, tmp_path, redis_program):
    tacl("init", tmp_path)
    before = sorted(tmp_path.rglob("*"))
    code, out, _ = tacl("doctor", "--config", tmp_path / "tacl.toml")
    assert code == 0 and "sensors" in out and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('comand = "true"', 'did you mean "command"'),
        ('command = "pythn train.py"', "pythn is not on the PATH"),
        ('command = "SEED=1 python trian.py"', "trian.py"),
        ('command = ["./run.sh"]', "chmod +x"),
        ('command = "sh \\"run.sh"', "quotes"),
        ('command = "true"\nworkdir = "elsewhere"', "workdir"),
        ('command = "true"\nstart_from = "old"', "start_from"),
        ('command = "true"\ngate = { command = "sh score.sh" }', "gate.command"),
        ('command = "true"\n[tariff]\nfile = "prices.csv"', "prices.csv"),
        ('command = "true"\n[worker]\ncores = [99999]', "99999"),
    ],
)
def test_each_fault_is_named(tacl, tmp_path, real_redis, keys, said):
    (tmp_path / "run.sh").write_text("true")
    code, failed, _ = examined(tacl, tmp_path, f'redis = "{real_redis.url}"\n[models.m]\n{keys}')
    assert code == 1 and len(failed) == 1 and said in failed[0]["detail"] + failed[0]["fix"]


def test_a_gang_needs_torchrun_and_enough_workers(tacl, tmp_path, redis_program, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    model = f'command = "/bin/sh"\nworkers = 4000\nenv = {{ PATH = "{tmp_path}" }}'
    _, [failed], every = examined(tacl, tmp_path, f"[models.m]\n{model}")
    assert "torchrun" in failed["detail"] and "needs 4000 workers" in every[-1]["detail"]


def test_it_runs_no_command_and_shows_no_password(tacl, tmp_path):
    (tmp_path / "file").write_text("")
    top = f'redis = "unix://:secret@{tmp_path}/none"\nstore = "file/models"'
    _, failed, every = examined(
        tacl, tmp_path, f'{top}\n[models.m]\ncommand = "cd . && touch ran"\ndevice = "gpu"\nmemory = "9TB"'
    )
    assert [check["subject"] for check in failed] == ["redis", "store"] and "secret" not in str(every)
    assert "no worker" in every[-1]["detail"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("keys", "result"), [("", "warning"), ('on_publish = "true"', "failed")])
def test_a_trainer_may_be_only_on_a_pools_workers(tacl, tmp_path, redis_program, keys, result):
    model = f'[models.m]\ncommand = "trainers/python train.py"\nworkdir = "trainers"\ndevice = "gpu"\n{keys}\n'
    pool = '[pools.p]\nengine = "command"\nstart = "true"\nstop = "true"\nmax = 1\ndevice = "gpu"\n'
    code, _, checks = examined(tacl, tmp_path, model + pool)
    (own,) = [each for each in checks if each["subject"] == "m"]
    assert (own["result"], code) == (result, result == "failed") and "no folder" in own["detail"]


def test_a_pool_counts_as_workers_and_its_mistakes_are_named(tacl, tmp_path, redis_program):
    model = '[models.m]\ncommand = "true"\ndevice = "gpu"\n'
    pool = '[pools.p]\nengine = "command"\nstart = "true"\nstop = "true"\nmax = 1\ndevice = "gpu"\n'
    code, _, checks = examined(tacl, tmp_path, model + pool)
    assert code == 0 and {each["result"] for each in checks if each["subject"] in ("m", "pool p")} == {"ok"}
    details = [each["detail"] for each in examined(tacl, tmp_path, f'{model}{pool}models = ["n"]')[2]]
    assert 'there is no model "n"' in details and any("no worker here" in each for each in details)

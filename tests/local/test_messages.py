"""What goes wrong first for a newcomer gets one line that names the cause."""

import pytest


def said(result, code=1):
    assert result.returncode == code and len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("command", ["up", "scheduler", "watch", "worker", "status", "replay"])
def test_a_wrong_key(project, command):
    (project.folder / "tacl.toml").write_text('[models.m]\ncomand = "true"')
    assert 'models.m: unknown key "comand"; did you mean "command"?' in said(project.tacl(command))


@pytest.mark.parametrize("command", ["up", "scheduler", "watch", "worker", "submit m"])
def test_an_unreachable_redis(project, command, tmp_path):
    (project.folder / "tacl.toml").write_text(f'redis = "unix://:secret@{tmp_path}/none"\n[models.m]\ncommand = "true"')
    line = said(project.tacl(*command.split()), code=3)
    assert f"{tmp_path}/none" in line and "secret" not in line


def test_no_config(project):
    assert "tacl init" in said(project.tacl("up"))


def test_no_redis_server(project):
    project.tacl("init")
    assert "apt install redis-server" in said(project.tacl("up", PATH=""))


def test_init_overwrites_nothing(project):
    (project.folder / "train.py").write_text("mine")
    assert "train.py exists" in said(project.tacl("init"))
    assert [(file.name, file.read_text()) for file in project.folder.iterdir()] == [("train.py", "mine")]


def test_a_file_that_is_no_recording(project):
    (project.folder / "notes").write_text("hello")
    assert "not a recording" in said(project.tacl("replay", "notes"))

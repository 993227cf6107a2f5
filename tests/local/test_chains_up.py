"""Two regional models after one shared model, with real processes."""

import pytest

from support import eventually

pytestmark = pytest.mark.usefixtures("redis_program")

CONFIG = """
[defaults]
within = "5m"
settle = 0

[models.embed]
command = 'cp vocabulary "$TACL_OUT/model"'

[models."demand-{region}"]
for_each = { region = ["north", "south"] }
after = { words = "embed" }
data = "data/region={region}"
train_on = "all"
env = { REGION = "{region}" }
command = 'echo $REGION $(cat "$TACL_INPUT_WORDS/model") > "$TACL_OUT/model"'

[models.demand-south]
train_on = "new"
# It passes only if each version is scored with the upstream version that it was trained with.
gate = { command = 'grep -q "$(cat "$TACL_INPUT_WORDS/model")" "$TACL_MODEL/model" && echo 1 || echo 0' }
"""


def test_regions_wait_for_their_upstream_and_follow_it_back(project):
    (project.folder / "tacl.toml").write_text(CONFIG)
    for region in ("north", "south"):
        (folder := project.folder / f"data/region={region}").mkdir(parents=True)
        (folder / "a.csv").write_text("row\na\n")

    def publish(word):
        (project.folder / "vocabulary").write_text(word)
        assert project.tacl("submit", "embed").returncode == 0

    def all_have(word):
        files = {region: project.folder / f"models/demand-{region}/current/model" for region in ("north", "south")}
        return all(file.exists() and file.read_text().split() == [region, word] for region, file in files.items())

    project.up()
    # This request must leave the only worker to the upstream, and then go on.
    assert project.tacl("submit", "demand-north").returncode == 0
    eventually(lambda: 'waits for the first version of "embed"' in project.tacl("status").stdout)
    publish("one")
    eventually(lambda: all_have("one"))
    publish("two")
    eventually(lambda: all_have("two"))
    assert project.tacl("rollback", "embed").returncode == 0
    eventually(lambda: all_have("one"))
    south = project.model("demand-south").live()
    assert (south.version, south.upstream, south.scores) == (3, {"embed": 1}, (1.0, 1.0))
    assert not project.said("attempt failed") and not project.said("store trouble; will try again")

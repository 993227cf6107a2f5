"""Which files are a model's code, what is hidden of a command, and which workers get an update."""

import json
import os
import time

import pytest
from msgspec.structs import replace

from driver import CPU, Planned
from learning import table
from pools.test_rentals import World, pool
from tacl.config import load
from tacl.config.code import code_of, recipe_id
from tacl.config.model import ModelConfig
from tacl.core import events
from tacl.core.domain import Leg, ModelPolicy, WorkerInfo
from tacl.estimates import predictions
from tacl.system.masking import Mask
from tacl.views.recipes import DifferingWorkers, recipe_ids
from tacl.views.scheduler import update_view
from tacl_workers.leg.recipe import note_leg

FILES = {
    "train.py": "import os, helper\nfrom lib import (\n    net,  # the (big) one\n)\ndef f():\n    import lazy.inner\n",
    "helper.py": "type Newer[T] = list[T]\nimport train\n",
    "lib/__init__.py": "",
    "lib/__main__.py": "from . import net",
    "lib/net.py": "from .layers import Dense",
    "lib/layers.py": "",
    "lib/unused.py": "",
    "src/lazy/inner.py": "",
    "serve.py": "",
    "run.sh": "cd lib\npython layers.py --config ../conf.yaml | tee ../made.yaml\n",
    "conf.yaml": "",
    "made.yaml": "",
    "data.csv": "",
    "venv/pyvenv.cfg": "",
    "venv/bin/torchrun": "#!/somewhere/python",
}
TRAIN = "helper.py lib/__init__.py lib/layers.py lib/net.py src/lazy/inner.py train.py"


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ({"command": "python train.py data.csv --save-config made.yaml > made.yaml"}, TRAIN),
        ({"command": ("venv/bin/torchrun", "train.py", "--config=conf.yaml")}, f"conf.yaml {TRAIN}"),
        ({"command": "python -m lib"}, "lib/__init__.py lib/__main__.py lib/layers.py lib/net.py"),
        ({"command": "python -c 'import serve; serve.go()'"}, "serve.py"),
        ({"command": "sh run.sh"}, "conf.yaml lib/layers.py run.sh"),
        ({"command": "python /in/the/image.py --config conf.yaml 'unclosed"}, ""),
        ({"command": "python train.py", "code": ("src", "*.sh")}, "run.sh src/lazy/inner.py"),
        ({"command": "python train.py", "code": ()}, ""),
    ],
)
def test_the_code_is_what_the_command_names_and_imports(tmp_path, keys, found):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    model = ModelConfig(workdir=str(tmp_path), **keys)
    before = recipe_id(model, code := code_of(model))
    assert list(code) == found.split()
    for name in FILES:
        (tmp_path / name).write_text(FILES[name] + "\n# edited")
        assert (recipe_id(model, code_of(model)) != before) == (name in code)
        (tmp_path / name).write_text(FILES[name])


@pytest.mark.parametrize(
    "command",
    [
        "train --api-key {0} --rate 0.1",
        "train --rate 0.1 --hf_token={0} --verbose --password '${0}'",
        "DB_PASSWORD='{0} too' train --rate 0.1",
        "train --rate 0.1 postgresql://me:{0}@db/shop",
        "curl -H 'Authorization: Bearer {0}' -u me:{0} && train --rate 0.1",
        """train --rate 0.1 --login '{{"password": "{0}"}}'""",
        "train --rate 0.1 from-the-environment hf_a1B2c3D4e5F6g7H8i9J0k1L2",
    ],
)
def test_secrets_in_a_command_or_in_params_are_masked(command):
    mask, text = Mask({"MY_TOKEN": "from-the-environment"}), command.format("hunter2")
    params = mask.params({"run": [text], "db": {"password": "hunter2"}, "max_tokens": 5, "name": "plain"})
    assert (params["max_tokens"], params["name"]) == (5, "plain")
    for shown in (mask.command(text), json.dumps(params)):
        assert "--rate 0.1" in shown and not any(secret in shown for secret in ("hunter2", "environment", "a1B2"))


def test_an_ordinary_command_is_not_masked():
    command = 'python train.py --tokenizer bert-base-uncased --token "$HF_TOKEN" --key-file key.pem --max-tokens 512'
    assert Mask({}).command(command) == command


@pytest.mark.parametrize(
    ("schedulers", "workers", "why"),
    [
        ("a.x", "b.x", "command or params"),
        ("a.x", "a.y", "code"),
        ("a.", "a.y", ""),
        ("a.x", "a.", ""),
        ("", "b.y", ""),
    ],
)
def test_a_worker_with_another_recipe_gets_no_update_until_it_has_the_same(schedulers, workers, why):
    driver, info = Planned(recipe=schedulers), WorkerInfo("w1", "s", CPU, ("m",), recipes=(workers,))
    driver.feed(events.WorkerJoined(info))
    driver.request("r")
    if why:
        assert driver.leg("r") is None
        view = update_view(driver.state, driver.state.updates["r"], driver.now_s, None)
        assert f"cpu has another recipe than the scheduler (its {why})" in view.why
        driver.feed(events.WorkerJoined(replace(info, recipes=(schedulers,))))
    assert driver.leg("r").workers == ("w1",)
    assert recipe_ids(driver.state) == {"m": schedulers if schedulers == "a.x" else workers}


def test_a_worker_that_misses_an_edit_is_reported_and_its_class_keeps_its_name_after_it():
    def announce(worker, recipe):
        driver.feed(events.WorkerJoined(WorkerInfo(worker, "s", CPU, ("m",), recipes=(recipe,))))

    driver, differing = Planned(CPU, CPU, recipe="a.new"), DifferingWorkers()
    for worker, recipe in (("w1", "a.old"), ("w2", "a.old"), ("w2", "a.new")):
        announce(worker, recipe)
    driver.request("r")
    assert driver.leg("r").workers == ("w2",) and differing.problems(driver.state, 0) == []
    (problem,) = differing.problems(driver.state, 60)
    assert "(such as w1) have another recipe than the scheduler for m (code)" in problem
    announce("w1", "a.new")
    driver.run(driver.leg("r"))
    assert list(driver.state.classes) == ["cpu"] and differing.problems(driver.state, 61) == []


def test_a_pool_with_an_old_image_is_tried_again_later_and_not_at_once():
    def may_run():
        return not predictions.mismatch(world.state, world.state.updates["r"], world.state.classes["p"])

    world = World({"p": pool(1.0)}, set())
    world.feed(events.Configured({"m": ModelPolicy(recipe="a.x")}, pools={"p": pool(1.0)}))
    for event in (events.Requested("r", "m"), events.RentProposed("p", "p-1")):
        world.feed(event)
    rental = world.state.rentals["p-1"].id
    world.feed(events.WorkerJoined(WorkerInfo("p-1", "s", CPU, ("m",), rental=rental, recipes=("a.old",))))
    world.feed(events.ReturnProposed("p-1"))
    assert not may_run()
    world.feed(events.Ticked(), 600)
    assert may_run()


@pytest.mark.parametrize("reloads", [False, True])
def test_a_pools_worker_that_alone_is_out_of_date_is_replaced_and_blocks_no_other(reloads):
    def join(name, recipe):
        rental = world.state.rentals[name].id
        world.feed(events.WorkerJoined(WorkerInfo(name, name, CPU, ("m",), rental=rental, recipes=(recipe,))))
        return rental

    world = World(pools := {"p": pool(1.0, least=2)}, set())
    world.feed(events.Configured({"m": ModelPolicy(recipe="a.new", within_s=200)}, pools=pools))
    world.run(5)
    first, _ = join("p-1", "a.old"), join("p-2", "a.new")
    world.feed(events.Requested("r", "m"))
    world.run(5)
    assert not world.state.attempts
    if reloads:
        join("p-1", "a.new")
    world.run(20)
    assert world.state.updates["r"].attempt.leg.workers in [("p-2",), *[("p-1",)] * reloads]
    assert len(world.state.rentals) == 2 and (first in [each.id for each in world.state.rentals.values()]) == reloads


@pytest.mark.parametrize(("epochs", "is_current"), [(5, True), (3, False)])
def test_a_version_is_judged_by_the_settings_that_its_leg_ran_and_not_those_at_its_pinning(project, epochs, is_current):
    own = project('command = "train"\nepochs = 5\nparams = { rate = 1 }', data="")
    own.train(update := own.pin().update)
    own.configure('command = "train"\nepochs = 5\nparams = { rate = 2 }')
    model = own.config.model("m")
    note_leg(own.store, Leg("attempt", update, "m", ("w",), epochs, epochs, 1.0, "m"), model, model.params, "cpu")
    own.publish(update)
    assert (own.store.live().recipe_digest == model.recipe_digest()) == is_current


def test_data_that_was_listed_for_another_window_is_listed_again(project):
    own = project("settle = 0", train_on="1d")
    for name in ("old", "recent"):
        own.write(f"{name}.csv", table(name))
    os.utime(own.data / "old.csv", (time.time() - 3 * 86_400,) * 2)
    requests = own.look()
    own.config.path.write_text(own.config.path.read_text().replace("1d", "7d"))
    own.config = load(own.config.path)
    own.restart()
    assert own.run(*requests)[1] == ["old", "recent"]


def test_a_pools_standing_worker_with_an_old_image_is_replaced_only_while_an_update_needs_that():
    world = World(pools := {"p": pool(1.0, least=1)}, set())
    world.feed(events.Configured({"m": ModelPolicy(recipe="a.new")}, pools=pools))
    world.run(5)
    rental = world.state.rentals["p-1"]
    world.feed(events.WorkerJoined(WorkerInfo("p-1", "s", CPU, ("m",), rental=rental.id, recipes=("a.old",))))
    world.feed(events.Ticked(), 601)
    world.feed(events.Requested("r", "m"))
    world.feed(events.Ticked(), 300)
    assert not rental.outdated
    world.feed(events.Ticked(), 301)
    world.run(10)
    assert rental.outdated and world.state.rentals and rental not in world.state.rentals.values()

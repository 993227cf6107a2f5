"""`[defaults]`, and one table for many models."""

import pytest

from tacl.config import Reloader, load
from tacl.config.layers import MAX_MODELS
from tacl.errors import TaclError

MANY = list(range(999))
REGIONS = """
[models."demand-{region}"]
for_each = { region = ["north", "south"] }
data = "lake/region={region}"
train_on = "all"
command = "python train.py"
"""


def loaded(folder, text, **included):
    for name, content in included.items():
        (folder / "teams").mkdir(exist_ok=True)
        (folder / "teams" / f"{name}.toml").write_text(content)
    (folder / "tacl.toml").write_text('include = ["teams/*.toml"]\n' + text)
    return load(folder / "tacl.toml")


def test_a_table_for_many_equals_its_models_written_out(tmp_path):
    short = f"""
        [Defaults]
        Within = "1h"
        params = {{ rate = 0.1, deep = true }}
        gate = {{ metric = "auc", at_least = 0.7 }}
        {REGIONS}
        inputs = {{ labels = "labels/region={{region}}" }}
        env = {{ REGION = "{{region}}", FORMAT = "{{other}}" }}
        [models.demand-south]
        within = false
        params = {{ rate = false }}
        gate = {{ At_Least = 0.9 }}
    """
    long = "".join(
        f"""
        [models.demand-{region}]
        data = "lake/region={region}"
        train_on = "all"
        command = "python train.py"
        inputs = {{ labels = "labels/region={region}" }}
        env = {{ REGION = "{region}", FORMAT = "{{other}}" }}
        params = {{ rate = {rate}, deep = true, region = "{region}" }}
        gate = {{ metric = "auc", at_least = {least} }}
        {within}
        """
        for region, rate, least, within in [("north", 0.1, 0.7, 'within = "1h"'), ("south", "false", 0.9, "")]
    )
    assert loaded(tmp_path, short).models == loaded(tmp_path, long).models


def test_several_lists_give_every_combination_and_numbers_stay_numbers(tmp_path):
    models = loaded(tmp_path, '[models."{kind}-{shop}"]\nfor_each = { kind = ["a", "b"], shop = [1, 2] }').models
    assert list(models) == ["a-1", "a-2", "b-1", "b-2"] and models["b-1"].params == {"kind": "b", "shop": 1}


def test_an_inherited_path_starts_at_the_file_that_names_it(tmp_path):
    main = '[defaults]\ntrain_on = "all"\ninputs = { labels = "labels" }\nretries = 5\nkeep = 3'
    config = loaded(tmp_path, main, one='[defaults]\nkeep = 4\n[models.m]\ndata = "d"\ninputs = { more = "more" }')
    model = config.model("m")
    assert [source.data for source in model.sources] == [str(tmp_path / x) for x in ("teams/d", "labels", "teams/more")]
    assert (model.workdir, model.retries, model.keep) == (str(tmp_path / "teams"), 5, 4)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[defaults]\nwithn = "1h"', 'defaults: unknown key "withn"; did you mean "within"?'),
        ('[defaults]\nwithin = "soon"' + REGIONS, "defaults.within (for model \"demand-north\"): 'soon' is not"),
        ('[defaults]\ngate = { metric = "x" }\n[models.m]\ngate.tolerance = 1', "models.m.gate (with [defaults]): "),
        ('[defaults]\ndata = "d"\n[models.m]', 'models.m (with [defaults]): "train_on" is missing'),
        ("[defaults]\nfor_each = { a = [1] }", 'defaults: unknown key "for_each"'),
        (REGIONS + "epochs = 0", 'models."demand-{region}".epochs (for model "demand-north"): expected'),
        (REGIONS + "[models.demand-south]\nepochs = 0", "models.demand-south.epochs: expected"),
        (REGIONS + "[models.demand-soth]\nkeep = 1", '"demand-soth" is not among the models of'),
        (REGIONS.replace("={region}", "={regoin}"), '.data: {regoin} is not in "for_each", which has: region'),
        (REGIONS.replace("train.py", "train.py {region}"), ".command: {region} is not filled into a command"),
        (REGIONS + 'gate.command = ["sh", "-c", "score {region}"]', ".gate.command: {region} is not filled"),
        (REGIONS.replace("south", "north"), 'model "demand-north" is already defined'),
        (REGIONS.replace("south", "a; b"), "'demand-a; b' cannot be a model's name"),
        (REGIONS.replace("-{region}", ""), 'write [models."demand-{region}"]'),
        (REGIONS.replace("-{region}", "-{region}-{shop}"), "it has no list for {shop}"),
        (REGIONS.replace('"north", "south"', ""), "for_each.region: expected a list"),
        (REGIONS.replace("for_each", "#"), "for_each: expected a table of lists"),
        (
            f'[models."m{{a}}-{{b}}-{{c}}"]\nfor_each = {{ a = {MANY}, b = {MANY}, c = {MANY} }}',
            f"would pass the limit of {MAX_MODELS:,}",
        ),
    ],
    ids=range(18),
)
def test_a_mistake_names_its_table_and_key(tmp_path, text, said):
    with pytest.raises(TaclError) as error:
        loaded(tmp_path, text)
    assert said in str(error.value) and "tacl.toml" in str(error.value)


def test_a_member_never_runs_without_its_override(tmp_path):
    good = REGIONS + "[models.demand-south]\nkeep = 3"
    reloader = Reloader(loaded(tmp_path, "", one=good))
    assert list(loaded(tmp_path, "", one=good.replace("keep", "kep")).models) == ["demand-north"]
    assert [reloader.poll() for _ in range(2)] == [False, True]
    assert reloader.config.model("demand-south").keep == 3

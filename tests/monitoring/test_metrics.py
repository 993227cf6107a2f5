import re

from msgspec.structs import replace

from manual import page
from tacl.config.model import ModelConfig, Trigger
from tacl.machine.state import Tally
from tacl.views.data import DataView
from tacl.views.scheduler import ClassView, ModelView, SchedulerView
from tacl_daemon.metrics import Metrics

IDLE = ModelView(0, 0, "", Tally())


def view(at_s=0.0, classes=(), **models):
    return SchedulerView(at_s, models, list(classes), [], {}, {})


def value(metrics, name, **labels):
    return metrics.registry.get_sample_value(f"tacl_{name}", labels)


def test_the_manual_lists_every_metric_and_no_other():
    (metrics := Metrics()).show(view(), {})
    families = [each for each in metrics.registry.collect() if each.name.startswith("tacl_")]
    exported = {(each.name + "_total" * (each.type == "counter"), each.type) for each in families}
    assert set(re.findall(r"^\| `(tacl_\w+)` \| (\w+) \|", page("metrics"), re.MULTILINE)) == exported


def test_only_a_scheduler_that_leads_and_moves_reports_on_the_pool(monkeypatch):
    def reported():
        return value(metrics, "leader"), value(metrics, "queue_depth", model="m")

    (metrics := Metrics()).show(view(m=IDLE), {})
    assert reported() == (1, 0)
    metrics.step_down()
    assert reported() == (0, None)
    metrics.show(view(m=IDLE), {})
    monkeypatch.setattr("tacl_daemon.metrics.HUNG_S", 0)
    assert reported() == (0, None)


def test_a_watcher_is_timed_on_the_schedulers_clock_even_if_it_never_spoke():
    metrics, models = Metrics(), dict.fromkeys(("watched", "unwatched", "by_hand"), IDLE)
    metrics.models = {
        "watched": ModelConfig(data="data", train_on="new"),
        "unwatched": ModelConfig(trigger=Trigger(cron="0 0 * * *")),
        "by_hand": ModelConfig(),
    }
    for at_s, watchers_clock_s in ((1000, 5), (1010, 15), (1020, 15)):
        metrics.show(view(at_s, **models), {"watched": DataView("watched", watchers_clock_s)})
    assert [value(metrics, "watcher_heard_timestamp_seconds", model=name) for name in models] == [1010, 1000, None]


def test_classes_of_one_hardware_share_a_label_and_unknown_power_is_left_out():
    known = ClassView("a100", "gpu", 3, 1, 200.0)
    classes = [known, replace(known, name="a100#2"), replace(known, name="t4"), replace(known, name="t4#2", watts=None)]
    (metrics := Metrics()).show(view(classes=classes), {})
    assert value(metrics, "workers", state="idle", **{"class": "a100"}) == 4
    assert [value(metrics, "power_watts", **{"class": name}) for name in ("a100", "a100#2", "t4")] == [400, None, None]


def test_a_failed_requests_bound_stays_due_while_its_retry_is_open():
    (metrics := Metrics()).show(view(idle=IDLE, retried=replace(IDLE, due_s=900.0, tally=Tally(unmet_s=100.0))), {})
    assert [value(metrics, "due_timestamp_seconds", model=name) for name in ("idle", "retried")] == [None, 100]

import re
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client import Histogram
from prometheus_client.parser import text_string_to_metric_families

from manual import page
from tacl.config.model import ModelConfig, Trigger
from tacl.machine.state import Tally
from tacl.views.data import DataView
from tacl.views.scheduler import ClassView, ModelView, SchedulerView
from tacl.views.status import Health, Reports, watches_of
from tacl_daemon.metrics import LATENCY_BUCKETS_S, Metrics

IDLE = ModelView(0, 0, "", Tally())


def reports(classes=(), **models):
    return Reports(SchedulerView(0.0, models, list(classes), [], {}, {}), Health(), {}, {})


def families(metrics):
    return [each for each in text_string_to_metric_families(metrics.exposition().decode()) if "tacl_" in each.name]


def value(metrics, name, **labels):
    samples = (sample for family in families(metrics) for sample in family.samples)
    return next((each.value for each in samples if (each.name, each.labels) == (f"tacl_{name}", labels)), None)


def test_the_manual_lists_every_metric_and_no_other():
    (metrics := Metrics()).show(reports(), {})
    exported = {(each.name + "_total" * (each.type == "counter"), each.type) for each in families(metrics)}
    assert set(re.findall(r"^\| `(tacl_\w+)` \| (\w+) \|", page("monitoring"), re.MULTILINE)) == exported


def test_only_a_scheduler_that_leads_and_moves_reports_on_the_pool(monkeypatch):
    def reported():
        return value(metrics, "leader"), value(metrics, "queue_depth", model="m")

    (metrics := Metrics()).show(reports(m=IDLE), {})
    assert reported() == (1, 0)
    metrics.step_down()
    assert reported() == (0, None)
    metrics.show(reports(m=IDLE), {})
    monkeypatch.setattr("tacl_daemon.metrics.HUNG_S", 0)
    assert reported() == (0, None)


def test_a_watcher_that_never_spoke_is_timed_from_the_schedulers_start():
    models = {
        "watched": ModelConfig(data="data", train_on="new"),
        "unwatched": ModelConfig(trigger=Trigger(cron="0 0 * * *")),
        "by_hand": ModelConfig(),
    }
    watches = watches_of(SimpleNamespace(models=models), {}, {"watched": DataView("watched", 1010)}, 1011)
    shown = reports(**dict.fromkeys(models, IDLE))._replace(health=Health(1000, watches=watches))
    (metrics := Metrics()).show(shown, models)
    assert [value(metrics, "watcher_heard_timestamp_seconds", model=name) for name in models] == [1010, 1000, None]


@given(st.lists(st.floats(0, 1e6) | st.sampled_from(LATENCY_BUCKETS_S), max_size=5))
def test_the_latencies_are_what_the_client_library_makes_of_them(latencies_s):
    (metrics := Metrics()).show(reports(m=IDLE), {})
    twin = Histogram("tacl_request_latency_seconds", "", ["model"], buckets=LATENCY_BUCKETS_S, registry=None)
    twin.labels("m")
    for latency_s in latencies_s:
        metrics.observe_latency("m", latency_s)
        twin.labels("m").observe(latency_s)
    [own] = [each for each in families(metrics) if each.name == "tacl_request_latency_seconds"]
    assert own.samples == next(iter(twin.collect())).samples


@given(st.text(st.sampled_from('ab "\\\n{}%s,=é'), min_size=1))
def test_any_name_of_hardware_stays_one_label(name):
    (metrics := Metrics()).show(reports([ClassView(name, "gpu", 3, 1, 200.0, packed=2)]), {})
    assert value(metrics, "packed_legs", **{"class": name}) == 2


def test_classes_of_one_hardware_share_a_label_and_unknown_power_is_left_out():
    known = ClassView("a100", "gpu", 3, 1, 200.0)
    classes = [known, replace(known, name="a100#2"), replace(known, name="t4"), replace(known, name="t4#2", watts=None)]
    (metrics := Metrics()).show(reports(classes=classes), {})
    assert value(metrics, "workers", state="idle", **{"class": "a100"}) == 4
    assert [value(metrics, "power_watts", **{"class": name}) for name in ("a100", "a100#2", "t4")] == [400, None, None]


def test_a_failed_requests_bound_stays_due_while_its_retry_is_open():
    (metrics := Metrics()).show(reports(idle=IDLE, retried=replace(IDLE, due_s=900.0, tally=Tally(unmet_s=100.0))), {})
    assert [value(metrics, "due_timestamp_seconds", model=name) for name in ("idle", "retried")] == [None, 100]

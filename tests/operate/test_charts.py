"""The charts that the status page and the simulator's report share, and the report in a browser."""

from itertools import combinations
from math import isfinite

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacl.views.charts.axes import elapsed_axis, value_axis
from tacl.views.charts.tracks import Bar, busy_spans, track
from tacl_ops.simulator import report
from tacl_ops.simulator.folder import read_scenario
from tacl_ops.simulator.ledger import LedgerRow, SimulationLedger, Uptime

SPANS = st.lists(st.tuples(st.integers(0, 80), st.integers(1, 20)).map(lambda own: (own[0], sum(own))), max_size=30)
CLOCK = elapsed_axis(0, 100)


def bars(spans):
    return [Bar("leg", "c0", *span, "") for span in spans]


def at_once(spans):
    return [sum(start <= second < end for start, end in spans) for second in range(100)]


@given(SPANS)
def test_no_leg_is_painted_over_another_and_no_sub_lane_is_spare(spans):
    drawn = track(bars(spans), CLOCK, 1000)
    assert len(drawn.marks) == len(spans) and drawn.sub_lanes == max(*at_once(spans), 1)
    for one, other in combinations(drawn.marks, 2):
        assert one.sub_lane != other.sub_lane or max(at_once([one.bar[2:4], other.bar[2:4]])) == 1


@given(SPANS, st.integers(0, 30))
def test_thinning_keeps_to_its_limit_and_loses_no_leg(spans, most):
    drawn = track(bars(spans), CLOCK, most)
    assert len(drawn.marks) <= max(most, drawn.sub_lanes)
    covered = at_once([mark.bar[2:4] for mark in drawn.marks])
    assert all(shown >= real for shown, real in zip(covered, at_once(spans), strict=True))


@given(SPANS)
def test_a_worker_is_busy_once_however_many_legs_it_has(spans):
    assert at_once(busy_spans(spans)) == [min(count, 1) for count in at_once(spans)]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2).map(sorted))
def test_any_two_numbers_get_an_axis(ends):
    axis = value_axis(*ends, str)
    assert axis.low < axis.high and 2 <= len(axis.ticks) <= 8 and all(isfinite(axis.place(end)) for end in ends)


@pytest.fixture
def shown(tmp_path, page):
    """Under "tacl", three legs are packed. The queue runs them in turn, and is late. "twin" does as "tacl" does."""
    files = {
        "scenario.toml": "",
        "workers.csv": "class,count,memory_gb\ngpu,1,16",
        "profiles.csv": "profile,class,seconds_per_sample,watts\nnet,gpu,1,100",
        "requests.csv": "id,profile,arrival_s,samples,epochs,bound_s\n"
        + "".join(f"{name},net,0,60,10,800\n" for name in ("first", "second", "third")),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    scenario = read_scenario(tmp_path)
    packed = [LedgerRow(name, "gpu-1", None, 50 * n, 50 * n + 600, 10) for n, name in enumerate(scenario.requests)]
    in_turn = [LedgerRow(name, "gpu-1", None, 600 * n, 600 * n + 600, 10) for n, name in enumerate(scenario.requests)]
    report.write(
        tmp_path,
        scenario,
        {"tacl": SimulationLedger(packed), "queue": SimulationLedger(in_turn), "twin": SimulationLedger(packed)},
        0,
    )
    page.goto((tmp_path / "report.html").as_uri())
    return page


def test_the_report_has_any_policys_late_requests(shown):
    queue = shown.locator("details", has_text="queue: 2 late requests")
    queue.locator("summary").click()
    assert [text.split()[:2] for text in queue.locator("tbody tr").all_inner_texts()] == [
        ["third", "16m40s"],
        ["second", "6m40s"],
    ]
    assert queue.locator("rect.late").count() == 2


def test_the_report_draws_packed_legs_apart_and_no_class_over_full(shown, photograph):
    first = shown.locator("details[open]")
    legs = [each.bounding_box() for each in first.locator("rect.leg").all()]
    assert len(legs) == len({round(each["y"]) for each in legs}) == 3
    assert first.locator(".scale span").first.inner_text() == "100%"
    photograph("report")


@pytest.mark.parametrize("width", [390, 1400])
def test_every_policys_whole_line_is_in_sight(shown, width, photograph):
    shown.set_viewport_size({"width": width, "height": 800})
    assert shown.locator("html").evaluate("root => root.scrollWidth") <= width
    chart = shown.get_by_role("img", name="Requests served by share")
    chart.scroll_into_view_if_needed()
    assert (box := chart.bounding_box())["x"] + box["width"] <= width
    on_top = """dots => dots.filter(dot => {
        const box = dot.getBoundingClientRect();
        return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === dot;
    }).map(dot => dot.textContent)"""
    assert sorted(chart.locator("circle").evaluate_all(on_top)) == sorted(["tacl", "queue", "twin"] * 4)
    photograph(f"report-{width}")


def test_the_area_under_the_power_line_is_the_energy_with_that_of_workers_that_are_up(shown, tmp_path):
    (tmp_path / "workers.csv").write_text("class,count,memory_gb,idle_watts\ngpu,1,16,40")
    scenario, ledger = read_scenario(tmp_path), SimulationLedger([LedgerRow("first", "gpu-1", None, 100, 700, 10)])
    ledger.uptime = [Uptime("gpu-1", 0, 1200)]
    [kwh] = (run.kwh for run in report.write(tmp_path, scenario, {"tacl": ledger}, 0).values())
    shown.reload()
    plot = shown.locator(".plot").first
    top_kw = float(plot.locator(".scale span").first.inner_text().split()[0])
    heights = [100 - float(point.split(",")[1]) for point in plot.locator("polyline").get_attribute("points").split()]
    assert top_kw * sum(heights) / len(heights) / 100 * 1200 / 3600 == pytest.approx(kwh, rel=0.01)

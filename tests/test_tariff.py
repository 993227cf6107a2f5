from bisect import bisect_right
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tacl.config.section import convert
from tacl.config.tariff import TariffConfig
from tacl.config.tariff_files import load_tariff
from tacl.core.tariff import from_series
from tacl.errors import TaclError


def at(text):
    return datetime.fromisoformat(text + "+00:00").timestamp()


def price(tariff, time_s):
    return tariff.prices[max(bisect_right(tariff.starts_s, time_s) - 1, 0)]


def load(folder, now, text=None, **keys):
    if text is not None:
        (folder / "prices.csv").write_text(text, encoding="utf-8")
        keys["file"] = "prices.csv"
    return load_tariff(convert(keys, TariffConfig, file="tacl.toml", key="tariff"), folder, at(now))


def hourly(tariff, start, hours):
    return [price(tariff, at(start) + 3600 * hour + 1) for hour in range(hours)]


def test_a_constant(tmp_path):
    assert load(tmp_path, "2024-01-01 00:00").prices == (1.0,)
    assert load(tmp_path, "2024-01-01 00:00", price=0).prices == (0.0,)
    assert load(tmp_path, "2024-01-01 00:00", price=400, unit="g/kWh").prices == (0.4,)


def test_a_daily_schedule_follows_the_wall_clock(tmp_path):
    keys = {"daily": {"22:00": 0.1, "2:30": 0.2, "03:00": 0.3}, "timezone": "Europe/Berlin"}
    tariff = load(tmp_path, "2024-03-30 00:00", **keys)
    assert hourly(tariff, "2024-03-30 00:30", 3) == [0.1, 0.2, 0.3]
    assert hourly(tariff, "2024-03-31 00:00", 3) == [0.1, 0.3, 0.3]
    assert hourly(tariff, "2024-04-27 19:00", 2) == [0.3, 0.1]
    assert list(tariff.starts_s) == sorted(set(tariff.starts_s))
    assert load(tmp_path, "2024-03-30 23:59", **keys) == tariff


AUTUMN = [  # 2021-10-30 23:00 UTC and the next three hours, in which Central Europe has 02:00 twice.
    (
        '"MTU (CET/CEST)","Price [EUR/MWh]","Currency","BZN|X"\n'
        '"31.10.2021 01:00 - 31.10.2021 02:00","10.5","EUR"\n"31.10.2021 02:00 - 31.10.2021 03:00","-2","EUR"\n'
        '"31.10.2021 02:00 - 31.10.2021 03:00","30","EUR"\n"31.10.2021 03:00 - 31.10.2021 04:00","40","EUR"\n'
        '"31.10.2021 04:00 - 31.10.2021 05:00","-",""\n',
        {},
    ),
    (
        "Local;Area;DKK;EUR\n2021-10-31 03:00;A;1;40\n2021-10-31 03:00;B;1;99\n2021-10-31 02:00;A;1;30,000\n"
        "2021-10-31 02:00;A;1;-2\n2021-10-31 01:00;A;1;10,500000\n",
        {"column": "eur", "unit": "EUR/MWh", "timezone": "Europe/Copenhagen", "where": {"Area": "A"}},
    ),
    (
        "Spot prices in EUR/MWh,,,\nUpdated 01-11-2021,,,\nDate,Hours,North,Sør\n31-10-2021,01\xa0-\xa002,1,10.5\n"
        "31-10-2021,02 - 03,1,-2\n31-10-2021,02 - 03,1,30\n31-10-2021,03 - 04,,40\nSource: a market\n",
        {"column": "Sør", "timezone": "Europe/Oslo"},
    ),
    (
        "2021-10-30T23:00:00Z,00:00,A,1.05\n2021-10-31T00:00:00Z,01:00,A,-.2\n"
        "2021-10-31T01:00:00Z,01:00,A,3\n2021-10-31T02:00:00Z,02:00,A,4\n",
        {"unit": "p/kWh"},
    ),
    (
        "Local,Time (UTC),gCO₂eq/kWh (direct),gCO₂eq/kWh (LCA)\n10/31/2021 1:00 AM,10/30/2021 11:00 PM,10.5,1\n"
        "10/31/2021 2:00 AM,10/31/2021 12:00 AM,-2,1\n10/31/2021 2:00 AM,10/31/2021 1:00 AM,30,1\n"
        "10/31/2021 3:00 AM,10/31/2021 2:00 AM,40,1\n",
        {"column": "direct", "timezone": "Asia/Tokyo"},
    ),
    (
        "time,USD per kWh\n31 Oct 2021 01:00 GMT+2,.0105\n31 Oct 2021 02:00 GMT+2,-.002\n"
        "31 Oct 2021 02:00 GMT+1,.03\n31 Oct 2021 03:00 GMT+1,.04\n",
        {},
    ),
]


@pytest.mark.parametrize(("text", "keys"), AUTUMN)
def test_each_kind_of_export_gives_the_same_prices_across_the_autumn_change(tmp_path, text, keys):
    tariff = load(tmp_path, "2021-10-30 12:00", text, **keys)
    gap = (0.0105 + 0.03 + 0.04) / 3
    assert hourly(tariff, "2021-10-30 22:00", 6) == pytest.approx([gap, 0.0105, -0.002, 0.03, 0.04, gap])


def test_a_unit_in_wide_brackets_is_read_and_one_in_the_cells_is_named(tmp_path):
    text = "start,price \uff08EUR/MWh\uff09\n2027-01-13T00:00Z,5\n"
    assert load(tmp_path, "2027-01-13 00:00", text).unit == "EUR"
    with pytest.raises(TaclError, match=r"line 2: .*€5' has no price"):
        load(tmp_path, "2027-01-13 00:00", text.replace(",5", ",€5"))


def test_the_hour_that_spring_skips_is_no_gap(tmp_path):
    text = "Time (CET/CEST),EUR/kWh\n31.03.2024 01:00,1\n31.03.2024 02:00,\n31.03.2024 03:00,3\n"
    assert hourly(load(tmp_path, "2024-03-31 00:00", text), "2024-03-31 00:00", 2) == [1, 3]


def test_rows_far_apart_each_hold_until_the_next(tmp_path):
    text = "From (UTC),EUR/kWh\n2024-01-01 07:00,3\n2024-01-01 22:00,1\n2024-01-02 07:00,4\n"
    assert hourly(load(tmp_path, "2024-01-01 00:00", text), "2024-01-01 21:00", 11) == [3] + [1] * 9 + [4]


def test_a_file_is_read_again_when_it_changes(tmp_path):
    first = load(tmp_path, "2024-01-01 00:00", "UTC,EUR/kWh\n2024-01-01 00:00,1\n")
    assert load(tmp_path, "2024-01-01 09:00", file="prices.csv") is first
    with pytest.raises(TaclError, match="line 2"):
        load(tmp_path, "2024-01-01 09:00", "UTC,EUR/kWh\n2024-01-01 00:00,free\n2024-01-01 01:00,1\n")
    assert load(tmp_path, "2024-01-01 09:00", "UTC,EUR/kWh\n2024-01-01 00:00,20\n").prices == (20,)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.just("no row") | st.integers(-5, 5), max_size=40), st.sampled_from([900, 3600]))
def test_known_prices_stand_and_no_gap_is_free(cells, step_s):
    cells = [0] * 45 + cells
    tariff = from_series({n * step_s: cell for n, cell in enumerate(cells) if cell != "no row"})
    for n, cell in enumerate([None, *cells, None], -1):
        found = price(tariff, n * step_s + 1)
        assert found > 0 if cell in (None, "no row") else found == cell


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (None, {"price": 1, "file": "a.csv"}, "only one of"),
        (None, {"file": "absent.csv"}, "cannot read .*absent.csv"),
        (None, {"daily": {"07:00": 1}}, "timezone"),
        (None, {"daily": {"25:00": 1}, "timezone": "UTC"}, "'25:00' is not a time of day"),
        (None, {"price": 1, "timezone": "Europe/Atlantis"}, "is not a zone"),
        (None, {"price": 1, "unit": "EUR"}, "is not a unit"),
        (None, {"price": float("nan")}, "price"),
        ("UTC,a,b\n2024-01-01 00:00,1,2", {}, 'set "column" to one of "a", "b"'),
        ("UTC,a,b\n2024-01-01 00:00,1,2", {"column": "c"}, '"c" names 0 columns'),
        ("UTC,a\n2024-01-01 00:00,1", {}, 'set "unit"'),
        ("Time (UTC+1),EUR/kWh\n2024-01-01 00:00,1", {}, 'set "timezone"'),
        ("UTC,EUR/kWh\n01/02/2024 00:00,1", {}, 'set "day_first"'),
        ("UTC,EUR/kWh\n2024-01-01 00:00,1\n2024-01-01 00:00,2", {}, "line 3: .* another price on line 2"),
        ("UTC,EUR/kWh\n2024-01-01 00:00,1\nnoon,2\n2024-01-01 13:00,2", {}, "line 3: 'noon' is not a time"),
        ("UTC,EUR/kWh\n2024-01-01 00:00 IST,1", {}, "is not a time"),
        ("UTC,EUR/kWh\n2024-01-01 00:00,0,25", {}, "3 values under 2 columns"),
        ("t,EUR/kWh\n2024-03-31 02:00,1", {"timezone": "Europe/Paris"}, "skip 2024-03-31 02:00"),
        ("UTC,EUR/kWh\n2024-01-01 00:00,-", {}, "line 2: .* has no price"),
        ("UTC,EUR/kWh\nsoon,1", {}, "no rows with a date"),
    ],
)
def test_what_is_wrong_or_left_open_is_named(tmp_path, text, keys, message):
    with pytest.raises(TaclError, match=message):
        load(tmp_path, "2024-01-01 00:00", text, **keys)


@pytest.mark.parametrize(
    ("text", "keys", "first", "step_s"),
    [
        (
            "REGION,SETTLEMENTDATE,RRP\n" + "".join(f"TAS1,2024/10/01 00:{5 * n:02}:00,{n}\n" for n in (1, 2, 3)),
            {"timezone": "Australia/Brisbane"},
            "2024-09-30 14:00",
            300,
        ),
        (
            "DeliveryDate,HourEnding,Lambda\n12/13/2025,23:00,1\n12/13/2025,24:00,2\n12/14/2025,1:00,3\n",
            {"timezone": "America/Chicago"},
            "2025-12-14 04:00",
            3600,
        ),
        (
            "Date,HE,Price\n2025-11-02,2,1\n2025-11-02,2,2\n2025-11-02,3,3\n",
            {"timezone": "America/Chicago"},
            "2025-11-02 06:00",
            3600,
        ),
        (
            "When,Price\n" + "".join(f"2025-01-01T0{n}:00Z,{n}\n" for n in (1, 2, 3)),
            {"times": "end"},
            "2025-01-01 00:00",
            3600,
        ),
        (
            "MTU (CET/CEST),Price\n30/03/2025 01:30:00 - 30/03/2025 01:45:00 (CET),1\n"
            "30/03/2025 01:45:00 (CET) - 30/03/2025 03:00:00 (CEST),2\n"
            "30/03/2025 03:00:00 (CEST) - 30/03/2025 03:15:00,3\n",
            {},
            "2025-03-30 00:30",
            900,
        ),
    ],
)
def test_each_price_starts_when_its_interval_does(tmp_path, text, keys, first, step_s):
    tariff = load(tmp_path, first, text, unit="EUR/kWh", **keys)
    assert [price(tariff, at(first) + step_s * n + 1) for n in range(3)] == [1, 2, 3]

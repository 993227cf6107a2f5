"""The reference pages have what the code has. The commands and the metrics are checked beside their own tests."""

import re
from typing import get_args

from msgspec import inspect

from manual import page
from tacl.bus.messages import Heartbeat, Quality
from tacl.config import _MainFile
from tacl.config.model import ModelConfig
from tacl.config.team import TeamConfig
from tacl.core.domain import Outcome
from tacl.core.events import Event
from tacl.core.instructions import Order


def keys(info):
    for each in info.types if isinstance(info, inspect.UnionType) else [info]:
        for field in getattr(each, "fields", ()):
            yield field.encode_name
            yield from keys(field.type)


def test_the_config_page_has_every_key():
    real = {key for kind in (_MainFile, TeamConfig, ModelConfig) for key in keys(inspect.type_info(kind))}
    # A key is explained in a row or a section of its own, or else in the line that opens one.
    places = re.findall(r"^(?:\|[^|]*|#.*|`.*)", page("config"), re.MULTILINE)
    assert not real - set(re.findall(r"`\[?(\w+)", " ".join(places)))


def test_the_formats_page_has_every_message_with_its_fields():
    kinds = [*get_args(Event), *get_args(Order), Heartbeat, Outcome, Quality]
    rows = [line.split("|") for line in page("formats").splitlines() if re.match(r"\| `[A-Z]", line)]
    listed = {row[1].strip("` "): set(re.findall(r"\w+", row[-3])) for row in rows}
    assert listed == {kind.__name__: set(kind.__struct_fields__) for kind in kinds}

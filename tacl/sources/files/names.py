"""What a file's name says: whether it is data, of which kind, and whether it is packed (compressed)."""

import re
from functools import lru_cache
from typing import Literal

Kind = Literal["table", "json", "text", "parquet", "other"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("csv", "tsv", "psv"), "table"),
    **dict.fromkeys(("jsonl", "ndjson"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    "log": "text",
}
PACKINGS = ("gz", "gzip", "bz2", "xz", "zst", "zstd")
# The suffix, then the number or the date that log rotation adds, and then that of compression.
_SUFFIXES = re.compile(rf"\.({'|'.join(_KINDS)})(?:[-._]\d[-._:+\dtz]*?|\.old)?(?:\.(?:{'|'.join(PACKINGS)}))?$")

_NOT_DATA = re.compile(
    r"""(?P<hidden> \..* )
    | (?P<system> thumbs\.db | desktop\.ini | __macosx | __pycache__ | lost\+found | tacl\.toml
        | _(success|(common_|spark_)?metadata|(started|committed)_.*) | .*_\$folder\$ )
    | (?P<side> .*\.(dvc|crc|md5|sha1|sha256|sha512|lock) | (readme|licen[cs]e)(\.(md|txt|rst))? )
    | (?P<backup> \#.*\# | .*~ | .*\.(bak|swp) )
    | (?P<temporary> ~\$.* | _temporary | _tmp | .*\.tmp[.-].* | tmp[a-z0-9][a-z0-9_]{7} | .*-luigi-tmp-\d+.*
        | .*\.(tmp|temp|part|partial|filepart|crdownload|download|incomplete|inprogress|_copying_)
        | .*\.(csv|tsv|jsonl?|parquet|log|txt|np[yz]|png|jpe?g|wav|bin|gz|zip|tar)\.(?!\d{8})[0-9a-f]{8} )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# A name that matches this cannot match _NOT_DATA. Most data files do, and this test is much faster.
_PLAIN = re.compile(r"[a-qsu-zA-QSU-Z0-9][^.]*\.(?:csv|tsv|jsonl?|parquet|log|np[yz]|png|jpe?g|wav)")
_REASONS = {
    "hidden": "a hidden name",
    "system": "a program's own file",
    "side": "it describes other files",
    "backup": "a backup",
    "temporary": "a temporary name",
}
# The reasons for names that nobody gives to data.
NEVER_DATA = {_REASONS["hidden"], _REASONS["system"]}


@lru_cache(maxsize=4)  # One reading of a file asks several times.
def kind_of(path: str) -> Kind:
    found = _SUFFIXES.search(path.lower())
    return _KINDS[found[1]] if found else "other"


def is_packed(path: str) -> bool:
    return path.rpartition(".")[2].lower() in PACKINGS


def unpacked(path: str) -> str:
    return path.rpartition(".")[0] if is_packed(path) else path


def may_be_json(path: str) -> bool:
    """Whether it is a JSON document by its name. Its content may still be JSON lines."""
    return "json" in path[-10:].lower() and unpacked(path).lower().endswith(".json")


def why_not_data(name: str) -> str:
    """Why a file or folder of this name is ignored. Empty if it is not."""
    if _PLAIN.fullmatch(name) and "-luigi-" not in name:
        return ""
    found = _NOT_DATA.fullmatch(name)
    return _REASONS[found.lastgroup or ""] if found else ""


def table_format(path: str) -> tuple[str, str] | None:
    """If only a Delta, Hudi or Iceberg table has such a path: that format, and the table's folder."""
    if "_delta_log" in path or ".hoodie" in path or ".metadata.json" in path:
        for name, own in (
            ("Delta", "_delta_log"),
            ("Hudi", r"\.hoodie"),
            ("Iceberg", r"metadata/[^/]*\.metadata\.json"),
        ):
            if found := re.match(rf"(|.*?/){own}(/|$|\.gz$)", path):
                return name, found[1].rstrip("/")
    return None

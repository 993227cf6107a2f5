"""The rules for names and for paths in tacl.toml."""

import os
import re
from pathlib import Path

# Safe as a folder, a Redis key, a label and a spreadsheet cell.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
NAME_RULE = "use up to 100 letters, digits, '_', '-' and '.', starting with a letter or digit"


def locate(place: str, folder: Path) -> str:
    """A URL as it is, or an absolute path."""
    return place if "://" in place else os.path.normpath(folder / os.path.expanduser(place))

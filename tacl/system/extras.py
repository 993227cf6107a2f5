"""The optional parts, and how to install one that is missing."""

import shlex
import sys
from importlib.util import find_spec


def install_command(extra: str) -> str:
    """The command that installs an extra into this environment. It names the packages, since tacl is on no index."""
    from importlib.metadata import requires

    needs = (each.partition(";") for each in requires("tacl-scheduler") or ())
    packages = [package.strip() for package, _, marker in needs if shlex.split(marker) == ["extra", "==", extra]]
    # uv makes environments without pip.
    installer = (
        [sys.executable, "-m", "pip", "install"] if find_spec("pip") else ["uv", "pip", "install", "-p", sys.executable]
    )
    return shlex.join([*installer, *packages])


def missing(what: str, extra: str) -> str:
    return f'{what} needs the extra "{extra}": {install_command(extra)}'

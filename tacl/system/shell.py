"""How a command from tacl.toml is started."""

import shutil
from collections.abc import Sequence


def argv_of(command: str | Sequence[str]) -> list[str]:
    """The arguments that run a command.

    A string runs in a shell that fails if any step, or part of a pipeline, fails.
    """
    if not isinstance(command, str):
        return list(command)
    # Debian's /bin/sh has no pipefail. Systems without bash have BusyBox's shell, which has.
    shell = [bash, "--posix"] if (bash := shutil.which("bash")) else ["/bin/sh"]
    return [*shell, "-e", "-o", "pipefail", "-c", command]

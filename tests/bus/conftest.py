import os
import shutil
import subprocess
from contextlib import ExitStack
from itertools import count

import pytest

from redis_servers import Replicated, Server


@pytest.fixture(params=["redis", "valkey"])
def program(request):
    found = os.environ.get(f"{request.param.upper()}_SERVER") or shutil.which(f"{request.param}-server")
    return found or pytest.skip(f"needs {request.param}-server")


@pytest.fixture
def start(program, tmp_path):
    """Starts a Server, or with `replicated` a whole group."""
    numbers = count()

    def start(*settings, replicated=False, **options):
        made = (Replicated if replicated else Server)(
            program, tmp_path / f"server{next(numbers)}", *settings, **options
        )
        stack.callback(made.close if replicated else made.kill)
        return made

    with ExitStack() as stack:
        yield start


@pytest.fixture
def tls(tmp_path):
    """A folder with a certificate for 127.0.0.1 that signs itself, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=tacl"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path

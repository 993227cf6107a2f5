"""Runs as the first rank's torchrun starts, in the trainer's own Python, and opens the gang's meeting point.

Left to itself, torchrun listens on every interface. It shares a server that its own process has on the same port, so
this makes that server first, on a socket that is bound to one address.
"""

import os
import socket
import sys


def open_meeting_point(host: str, port: int) -> object:
    from torch.distributed import TCPStore

    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


# A wrapper around torchrun may start other Pythons first.
if "--node-rank=0" in sys.argv and (place := os.environ.pop("TACL_LISTEN", "")):
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    host, _, port = place.rpartition(":")
    try:
        server = open_meeting_point(host, int(port))
    except Exception as error:  # Python would print it and go on, and torchrun would then listen everywhere.
        print(f'tacl: the gang cannot meet at {place}: {error}; see "address" under [worker]', file=sys.stderr)
        os._exit(1)

"""Opens a gang's rendezvous server. The trainer's own Python imports this as the first rank's torchrun starts.

Left to itself, torchrun listens on every interface. It reuses a server that its own process already has on the same
port, so this module opens that server first, on a socket that is bound to one address.
"""

import os
import socket
import sys


def open_rendezvous(host: str, port: int) -> object:
    from torch.distributed import TCPStore

    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


# A wrapper around torchrun may start other Pythons first.
if "--node-rank=0" in sys.argv and (address := os.environ.pop("TACL_LISTEN", "")):
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    host, _, port = address.rpartition(":")
    try:
        server = open_rendezvous(host, int(port))
    except Exception as error:  # Python would print it and go on, and torchrun would then listen everywhere.
        print(f'tacl: the gang cannot meet at {address}: {error}; see "address" under [worker]', file=sys.stderr)
        os._exit(1)

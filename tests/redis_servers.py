"""Real Redis servers on loopback: one alone, or a primary with a replica and three Sentinels."""

import random
import signal
import socket
import subprocess
import time
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support import eventually

PASSWORD, SENTINEL_PASSWORD = "pass-secret", "watch-secret"


def free_port():
    """Below the ports that the kernel hands out, so that nothing takes it while its server restarts."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(12_000, 32_000)))
            return port


class Server:
    """With `tls`, a folder that has cert.pem and key.pem, it speaks only TLS and wants that certificate back."""

    def __init__(self, program, folder, *settings, tls=None, sentinel=False):
        folder.mkdir(parents=True)
        self.folder, self.port = folder, free_port()
        self._command = [program, str(folder / "conf"), *["--sentinel"] * sentinel]
        password = SENTINEL_PASSWORD if sentinel else PASSWORD
        lines = ["bind 127.0.0.1", f'dir "{folder}"', "logfile log", f"requirepass {password}"]
        if not sentinel:
            lines += ["appendonly yes", "appendfsync always", 'save ""', f"masterauth {PASSWORD}"]
            lines += ["repl-diskless-sync-delay 0"]
        options = {"password": password, "protocol": 2, "socket_timeout": 5, "retry": Retry(NoBackoff(), 0)}
        if tls:
            lines += ["port 0", f"tls-port {self.port}", "tls-replication yes", f'tls-key-file "{tls}/key.pem"']
            lines += [f'tls-{name}-file "{tls}/cert.pem"' for name in ("cert", "ca-cert")]
            options |= {"ssl": True, "ssl_keyfile": f"{tls}/key.pem"}
            options |= dict.fromkeys(("ssl_certfile", "ssl_ca_certs"), f"{tls}/cert.pem")
        else:
            lines += [f"port {self.port}"]
        (folder / "conf").write_text("\n".join([*lines, *settings, ""]))
        self.admin = redis.Redis("127.0.0.1", self.port, **options)
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command)
        eventually(lambda: (self.info().get("loading", 0) == 0 and self.info()) or self.process.poll() is not None)
        assert self.process.poll() is None, (self.folder / "log").read_text()
        if "--sentinel" in self._command:
            # A Sentinel otherwise takes ten or twenty seconds to get over each fault.
            periods_ms = ("info-period", 1000, "publish-period", 500, "tilt-period", 2000)
            self.admin.execute_command("sentinel", "debug", *periods_ms)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def info(self):
        """Empty while it does not answer."""
        try:
            return self.admin.info()
        except redis.RedisError:
            return {}


class Replicated:
    def __init__(self, program, folder, *settings, tls=None, down_after_ms=1000):
        first = Server(program, folder / "redis0", *settings, tls=tls)
        second = Server(program, folder / "redis1", f"replicaof 127.0.0.1 {first.port}", *settings, tls=tls)
        self.servers = [first, second]
        eventually(lambda: second.info().get("master_link_status") == "up")
        watch = [f"monitor pool 127.0.0.1 {first.port} 2", f"auth-pass pool {PASSWORD}"]
        watch += [f"down-after-milliseconds pool {down_after_ms}", "failover-timeout pool 3000"]
        self.sentinels = [
            Server(program, folder / f"sentinel{n}", *(f"sentinel {line}" for line in watch), tls=tls, sentinel=True)
            for n in range(3)
        ]
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/pool?sentinel_password={SENTINEL_PASSWORD}"

    def settled(self):
        """Wait until every Sentinel sees one primary with a replica that has caught up, and return the two."""
        return eventually(lambda: self._pair() or time.sleep(0.2))

    def fail_over(self):
        def begun():
            with suppress(redis.ResponseError):  # It has not seen enough of the replica yet.
                return self.sentinels[0].admin.sentinel_failover("pool")

        eventually(begun)

    def close(self):
        for server in (*self.servers, *self.sentinels):
            server.kill()

    def _pair(self):
        views = [each.admin.sentinel_master("pool") for each in self.sentinels]
        primary, replica = sorted(self.servers, key=lambda server: server.port != views[0]["port"])
        agreed = all(
            (view["port"], view["flags"], view["num-other-sentinels"]) == (primary.port, "master", 2) for view in views
        )
        seen = [other for each in self.sentinels for other in each.admin.sentinel_slaves("pool")]
        known = len(seen) == 3 and all(not each["is_sdown"] and each["master-link-status"] == "ok" for each in seen)
        linked = primary.info().get("slave0", {}).get("state") == "online"
        return agreed and known and linked and replica.info().get("master_link_status") == "up" and (primary, replica)

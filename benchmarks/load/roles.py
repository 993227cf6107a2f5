"""The processes of the load benchmark. On every side, a task only notes in Redis when it began."""

import os
import sys
import threading
import time
from functools import cache

import redis

STARTS = "starts"


@cache
def _client(url: str) -> redis.Redis:
    return redis.from_url(url)


def note_start(url: str | None = None) -> None:
    _client(url or os.environ["LOAD_REDIS"]).rpush(STARTS, time.time())


def scheduler() -> None:
    """The shipped daemon, with a store that answers at once."""
    from tacl import config
    from tacl.core.events import Concluded, Pinned
    from tacl.system import logs
    from tacl_daemon import releases, scheduler

    releases.Releases.pin = lambda self, pin: Pinned(pin.update)
    releases.Releases.publish = lambda self, publish: Concluded(publish.update, "published", 1)
    releases.Releases.discard = releases.Releases.maintain = lambda *_: None
    logs.configure("scheduler")
    scheduler.run(config.load("tacl.toml"), threading.Event())


def workers(count: str, epoch_s: str, note_starts: str) -> None:
    from tacl import config
    from tacl.bus import Bus
    from tacl_workers import simulated

    url = config.load("tacl.toml").redis

    def begin(worker: object, leg: object) -> simulated.Pace:
        if int(note_starts):
            note_start(url)
        return simulated.Pace(epoch_s=float(epoch_s), watts=100.0)

    simulated.run(Bus(url), simulated.alike(int(count)), threading.Event(), begin)


def _celery():
    from celery import Celery

    app = Celery(broker=os.environ["LOAD_REDIS"])
    return app, app.task(name="noop")(note_start)


def _dramatiq():
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    broker = RedisBroker(url=os.environ["LOAD_REDIS"])
    return broker, dramatiq.actor(note_start, actor_name="noop", broker=broker)


def celery(slots: str) -> None:
    _celery()[0].worker_main(["worker", "--concurrency", slots])


def dramatiq(slots: str) -> None:
    from dramatiq import Worker

    Worker(_dramatiq()[0], worker_threads=int(slots)).start()
    threading.Event().wait()


def sender(side: str):
    return _celery()[1].delay if side == "celery" else _dramatiq()[1].send


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

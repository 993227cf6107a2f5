"""What tacl uses of the standard library's threads, clocks and randomness, on the simulated kernel."""

import concurrent.futures
import queue
import secrets
import threading
import time
from collections import deque
from types import SimpleNamespace

from faults.kernel import START_S, Waiters, kernel


class Event:
    def __init__(self):
        self._set, self._waiters = False, Waiters()

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        self._waiters.notify()

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        return self._waiters.wait_for(self.is_set, timeout)


class Lock:
    def __init__(self):
        self._held, self._waiters = False, Waiters()

    def __enter__(self):
        if self._held:
            self._waiters.wait_for(lambda: not self._held)
        self._held = True

    def __exit__(self, *_):
        self._held = False
        self._waiters.notify()


class Condition(Lock):
    def __init__(self):
        super().__init__()
        self._listeners = Waiters()
        self.notify_all = self._listeners.notify

    def wait_for(self, ready, timeout=None):
        self.__exit__()
        self._listeners.wait_for(lambda: not self._held and ready(), timeout)
        self.__enter__()
        return ready()


class Thread:
    def __init__(self, target, args=(), daemon=True, name="", after_s=0.0):
        self._work, self._after_s, self._ended = lambda: target(*args), after_s, Event()

    def start(self):
        kernel.spawn(kernel.process, lambda: (self._work(), self._ended.set()), self._after_s)

    def is_alive(self):
        return not self._ended.is_set()

    def join(self, timeout=None):
        self._ended.wait(timeout)


class SimpleQueue:
    def __init__(self):
        self._items, self._waiters = deque(), Waiters()
        self.qsize, self.get_nowait = self._items.__len__, self._items.popleft

    def put(self, item):
        self._items.append(item)
        self._waiters.notify()

    def get(self, timeout=None):
        if not self._waiters.wait_for(self.qsize, timeout):
            raise queue.Empty
        return self._items.popleft()


class Future:
    def __class_getitem__(cls, _):
        return cls

    def __init__(self):
        self._end, self.watchers = None, []

    def done(self):
        return self._end is not None

    def set_result(self, result, error=None):
        self._end = result, error
        for waiters in self.watchers:
            waiters.notify()

    def set_exception(self, error):
        self.set_result(None, error)

    def result(self):
        result, error = self._end
        if error:
            raise error
        return result


def wait(futures, timeout=None, return_when=concurrent.futures.FIRST_COMPLETED):
    waiters = Waiters()
    for future in futures:
        future.watchers.append(waiters)
    return SimpleNamespace(done=waiters.wait_for(lambda: [each for each in futures if each.done()], timeout))


class ThreadPoolExecutor:
    def __init__(self, *_):
        pass

    def submit(self, work, *args):
        Thread(work, args).start()

    def shutdown(self, **_):
        pass


STAND_INS = [
    (
        threading,
        SimpleNamespace(
            Event=Event,
            Lock=Lock,
            Condition=Condition,
            Thread=Thread,
            Timer=lambda after_s, work, args=(): Thread(work, args, after_s=after_s),
        ),
    ),
    (
        time,
        SimpleNamespace(
            time=lambda: kernel.now_s + kernel.process.skew_s,
            monotonic=lambda: kernel.now_s - START_S + 1000,
            thread_time=lambda: 0.0,
            sleep=lambda seconds: Event().wait(seconds),
        ),
    ),
    (
        secrets,
        SimpleNamespace(
            token_hex=lambda size: kernel.random.randbytes(size).hex(),
            randbits=lambda bits: kernel.random.getrandbits(bits),
        ),
    ),
    (queue, SimpleNamespace(SimpleQueue=SimpleQueue, Empty=queue.Empty)),
    (concurrent.futures.Future, Future),
    (concurrent.futures.wait, wait),
    (concurrent.futures.ThreadPoolExecutor, ThreadPoolExecutor),
]

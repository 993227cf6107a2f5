"""Processes and threads as greenlets on one simulated clock, so that a seed fixes every interleaving."""

import random
from heapq import heappop, heappush
from itertools import count
from math import inf

from greenlet import getcurrent, greenlet

START_S = 1e9
MOST_STEPS = 500_000


class Killed(BaseException):
    """Unwinds the threads of a dead process. They can do no more I/O on the way."""


class Broken(BaseException):
    """A promise does not hold. No handler in tacl catches it."""


class Process:
    def __init__(self, name, skew_s=0.0):
        self.name, self.skew_s = name, skew_s
        self.threads = {}
        self.dead, self.frozen_until_s = False, 0.0
        # For each service, until when it is out of reach.
        self.cut_until_s = {}
        # A kind of step on the network, how many more of them pass, and what then happens.
        self.trap = None


class Kernel:
    """A thread runs until it waits. Only waiting takes time."""

    def reset(self, seed):
        self.random, self.now_s, self.steps = random.Random(seed), START_S, 0
        self._due, self._numbers, self._living, self._hub = [], count(), {}, getcurrent()

    @property
    def process(self):
        return getcurrent().process

    def spawn(self, process, work, after_s=0.0):
        def life():
            try:
                self._check(process)
                work()
            except Killed:
                pass
            finally:
                del process.threads[thread], self._living[thread]

        thread = greenlet(life, self._hub)
        thread.process, thread.ticket = process, 0
        process.threads[thread] = self._living[thread] = None
        self.wake(thread, after_s)
        return thread

    def wake(self, thread, after_s=0.0):
        heappush(self._due, (self.now_s + after_s, next(self._numbers), thread, thread.ticket))

    def sleep(self, seconds):
        """Until then, or until `wake`."""
        thread, until_s = getcurrent(), self.now_s + max(seconds, 0.0)
        process = thread.process
        self._check(process)
        if self._due and until_s < self._due[0][0] and process.frozen_until_s <= until_s:
            self.now_s = until_s
            return
        if seconds < inf:
            heappush(self._due, (until_s, next(self._numbers), thread, thread.ticket))
        self._hub.switch()
        self._check(process)

    def kill(self, process):
        process.dead, process.frozen_until_s = True, 0.0
        for thread in process.threads:
            self.wake(thread)

    def run(self, main):
        """Until that thread ends. An exception in any thread ends the run."""
        due = self._due
        try:
            while not main.dead:
                at_s, _, thread, ticket = heappop(due)
                if ticket == thread.ticket and not thread.dead:
                    self.now_s = at_s
                    if (left_s := thread.process.frozen_until_s - at_s) > 0:
                        self.wake(thread, left_s + self.random.random() / 100)
                    else:
                        thread.ticket += 1
                        thread.switch()
        finally:
            while self._living:
                thread = next(iter(self._living))
                thread.process.dead = True
                thread.switch()

    def _check(self, process):
        if process.dead:
            raise Killed
        self.steps += 1
        if self.steps > MOST_STEPS:
            raise Broken(f"{process.name} is busy without end")


kernel = Kernel()


class Waiters:
    """The threads that wait for something."""

    def __init__(self):
        self._threads = {}

    def wait_for(self, ready, timeout=None):
        thread, until_s = getcurrent(), kernel.now_s + (inf if timeout is None else timeout)
        while not (result := ready()) and kernel.now_s < until_s:
            self._threads[thread] = None
            try:
                kernel.sleep(until_s - kernel.now_s)
            finally:
                self._threads.pop(thread, None)
        return result

    def notify(self):
        for thread in self._threads:
            kernel.wake(thread)
        self._threads.clear()

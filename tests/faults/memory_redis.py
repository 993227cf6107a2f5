"""Redis in memory, on the simulated clock. It runs tacl's own Lua, and can go back to an earlier copy of itself."""

from bisect import bisect_left, bisect_right
from copy import copy
from functools import cache
from math import inf

import redis
from lupa.lua51 import LuaRuntime, lua_type

from faults.kernel import Waiters, kernel
from faults.network import Service

_ENDS = {b"-": (0, 0), b"+": (inf, 0)}
_lua = LuaRuntime(encoding=None)


@cache
def _compiled(script):
    return _lua.eval(f"function(redis, KEYS, ARGV) {script} end".encode())


def _reply(value):
    return list(map(_reply, value.values())) if lua_type(value) == "table" else value


def _bytes(value):
    return value if type(value) is bytes else str(value).encode()


def _id(text):
    return _ENDS.get(text) or (*map(int, text.lstrip(b"(").split(b"-")), 0)[:2]


class Redis(Service):
    """Methods are named after commands, and take bytes. `on_write` is told the process, the key and the value."""

    name, failure = "redis", redis.ConnectionError

    def __init__(self, note, on_write):
        super().__init__(note)
        self._on_write, self.skew_s = on_write, 0.0
        self._values, self._expiry_s, self._waiters = {}, {}, {}
        self._api = _lua.table_from({b"call": self._from_lua})
        self.caller = None

    def backup(self):
        return {key: copy(value) for key, value in self._values.items()}, dict(self._expiry_s)

    def restart(self, down_s, backup=None):
        if backup:
            self._values, self._expiry_s = backup
        self.restarts += 1
        self.down_until_s = kernel.now_s + down_s
        for waiters in self._waiters.values():
            waiters.notify()

    def run(self, command, *args):
        def work(process):
            self.caller = process
            return command(*args)

        return self.call(work)

    def eval(self, script, keys, args):
        return _reply(_compiled(script)(self._api, _lua.table(*keys), _lua.table(*args)))

    def _from_lua(self, command, *args):
        result = getattr(self, "delete" if command == b"DEL" else command.decode().lower())(*map(_bytes, args))
        if type(result) is list:
            return _lua.table(*(False if each is None else each for each in result))
        return False if result is None else result

    def _block(self, keys, ready, timeout_s):
        restarts, waiters = self.restarts, self._waiters.setdefault(keys[0], Waiters())
        self._waiters |= dict.fromkeys(keys, waiters)
        found = waiters.wait_for(lambda: self.restarts != restarts or ready(), timeout_s)
        if self.restarts != restarts:
            raise self.failure("connection closed")
        return found or None

    def _wrote(self, key, value):
        self._on_write(self.caller, key.decode().partition(":")[2], value)
        if key in self._waiters:
            self._waiters[key].notify()

    def time(self):
        return [b"%d" % part for part in divmod(int((kernel.now_s + self.skew_s) * 1e6), 10**6)]

    def get(self, key):
        if self._expiry_s.get(key, inf) <= kernel.now_s + self.skew_s:
            self.delete(key)
        return self._values.get(key)

    def set(self, key, value, *options):
        if b"NX" in options and self.get(key) is not None:
            return None
        self._values[key] = value
        if options:
            (self.pexpire if options[-2] == b"PX" else self.expire)(key, options[-1])
        self._wrote(key, value)
        return b"OK"

    def delete(self, *keys):
        for key in keys:
            self._expiry_s.pop(key, None)
        return sum(bool(self._values.pop(key, None)) for key in keys)

    def sadd(self, key, member):
        self._values.setdefault(key, set()).add(member)

    def srem(self, key, member):
        self._values.get(key, set()).discard(member)

    def sismember(self, key, member):
        return int(member in self._values.get(key, ()))

    def exists(self, key):
        return int(bool(self.get(key)))

    def pexpire(self, key, ms):
        return self.expire(key, int(ms) / 1000)

    def expire(self, key, seconds):
        self._expiry_s[key] = kernel.now_s + self.skew_s + float(seconds)
        return 1

    def hgetall(self, key):
        return [part for pair in self._values.get(key, {}).items() for part in pair]

    def hget(self, key, field):
        return self._values.get(key, {}).get(field)

    def hmget(self, key, *fields):
        return [self.hget(key, field) for field in fields]

    def hset(self, key, *pairs):
        self._values.setdefault(key, {}).update(fields := dict(zip(pairs[::2], pairs[1::2], strict=True)))
        self._wrote(key, fields)
        return 1

    def hdel(self, key, *fields):
        return sum(self._values.get(key, {}).pop(field, None) is not None for field in fields)

    def rpush(self, key, value):
        self._values.setdefault(key, []).append(value)
        self._wrote(key, value)
        return len(self._values[key])

    def lpop(self, key):
        return self._values[key].pop(0) if self._values.get(key) else None

    def blpop(self, keys, timeout_s):
        return self._block(
            keys, lambda: next(((key, self.lpop(key)) for key in keys if self.get(key)), None), timeout_s
        )

    # A stream is a list of (id, the id as text, fields).

    def xadd(self, key, wanted, *pairs):
        stream = self._values.setdefault(key, [])
        last = stream[-1][0] if stream else (0, 0)
        now = int((kernel.now_s + self.skew_s) * 1000), 0
        at = max(now, (last[0], last[1] + 1)) if wanted == b"*" else _id(wanted)
        if at <= last:
            raise redis.ResponseError("The ID specified in XADD is equal or smaller than the target stream top item")
        stream.append((at, b"%d-%d" % at, dict(zip(pairs[::2], pairs[1::2], strict=True))))
        self._wrote(key, stream[-1][2])
        return stream[-1][1]

    def xlen(self, key):
        return len(self._values.get(key, ()))

    def xtrim(self, key, _minid, at):
        stream = self._values.get(key, [])
        del stream[: bisect_left(stream, _id(at), key=lambda entry: entry[0])]
        return 1

    def entries(self, key, first, last=b"+", count=None):
        stream = self._values.get(key, [])
        start = (bisect_right if first.startswith(b"(") else bisect_left)(stream, _id(first), key=lambda each: each[0])
        end = bisect_right(stream, _id(last), key=lambda each: each[0])
        return [entry[1:] for entry in stream[start:end][:count]]

    def xrange(self, key, first, last, _=None, count=None):
        found = self.entries(key, first, last, count and int(count))
        return [_lua.table(at, _lua.table(*(part for pair in fields.items() for part in pair))) for at, fields in found]

    def xread(self, key, after, count, timeout_s):
        found = self._block([key], lambda: self.entries(key, b"(" + after, count=count), timeout_s)
        return [(key, found)] if found else []


class Client:
    """The calls of redis-py that tacl makes."""

    def __init__(self, server):
        self._server, self._run, self.connection_pool = server, server.run, self

    def __getattr__(self, name):
        command = getattr(self._server, name)
        return lambda *args: self._run(command, *map(_bytes, args))

    def info(self):
        return {}

    def close(self):
        pass

    def disconnect(self, **_):
        pass

    def eval(self, script, key_count, *args):
        args = list(map(_bytes, args))
        return self._run(self._server.eval, script, args[:key_count], args[key_count:])

    def time(self):
        return list(map(int, self._run(self._server.time)))

    def mget(self, keys):
        return self._run(lambda: [self._server.get(key.encode()) for key in keys])

    def hmget(self, key, first, *more):
        fields = [first, *more] if isinstance(first, str) else first
        return self._run(self._server.hmget, *map(_bytes, (key, *fields)))

    def hgetall(self, key):
        flat = self.__getattr__("hgetall")(key)
        return dict(zip(flat[::2], flat[1::2], strict=True))

    def hvals(self, key):
        return list(self.hgetall(key).values())

    def blpop(self, keys, timeout):
        return self._run(self._server.blpop, list(map(_bytes, keys)), timeout)

    def xrange(self, key, first, last="+", count=None):
        return self._run(self._server.entries, *map(_bytes, (key, first, last)), count)

    def xread(self, streams, count, block):
        [(key, after)] = streams.items()
        return self._run(self._server.xread, key.encode(), after.encode(), count, block / 1000)

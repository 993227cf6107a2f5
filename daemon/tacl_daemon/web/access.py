"""Who is calling, and how often they may. All of this runs on the server's event loop, so it needs no lock."""

import hmac
import math
import time
from collections.abc import Callable
from http import HTTPStatus

from anyio import CapacityLimiter, move_on_after, to_thread
from litestar.exceptions import HTTPException

from tacl.actions import tokens
from tacl.actions.tokens import StoredToken, Token
from tacl.config import NAME, Config
from tacl.errors import TaclError

# A token is read from the store again after this long, so a revoked one works no longer than that.
TRUSTED_S = 1.0
STORE_PATIENCE_S = 3.0
LOGIN_S = 7 * 86_400
CALLS_PER_S, BODY_BYTES_PER_S, WRONG_TOKENS_PER_S = 100, 1_000_000, 5
# So many seconds' worth of calls may come at once.
BURST_S = 5.0
# The share of a core that one token's calls may take from the scheduler's process.
CPU_SHARE = 0.25
LONGEST_DEBT_S, MOST_ACCOUNTS = 15.0, 10_000


class RateLimit:
    """Each caller's calls are charged in seconds, and a caller who is more than a burst ahead of the clock waits."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._paid_until_s: dict[str, float] = {}

    def check(self, caller: str) -> None:
        if (wait_s := self._paid_until_s.get(caller, -math.inf) - time.monotonic() - BURST_S) > 0:
            headers = {"Retry-After": str(math.ceil(wait_s))}
            raise HTTPException(self._refusal, status_code=HTTPStatus.TOO_MANY_REQUESTS, headers=headers)

    def charge(self, caller: str, cost_s: float) -> None:
        now_s = time.monotonic()
        until_s = max(self._paid_until_s.pop(caller, now_s), now_s) + cost_s
        self._paid_until_s[caller] = min(until_s, now_s + LONGEST_DEBT_S)
        if len(self._paid_until_s) > MOST_ACCOUNTS:
            del self._paid_until_s[next(iter(self._paid_until_s))]


class Access:
    """Checks tokens and the page's cookies. Each check raises HTTPException if it fails."""

    def __init__(self, config: Callable[[], Config] | None) -> None:
        self._config = config
        # By name, when a token was last read, and what the store had.
        self._known: dict[str, tuple[float, StoredToken]] = {}
        self._threads = CapacityLimiter(2)
        self._guesses = RateLimit("too many wrong tokens have come from this address")
        self._calls = RateLimit(
            f"this token is over its limit of {CALLS_PER_S} calls or {BODY_BYTES_PER_S:,} bytes a second, "
            f"or of {CPU_SHARE:.0%} of a core"
        )

    async def check_token(self, secret: str, address: str, *, even_without_store: bool = False) -> StoredToken:
        """With `even_without_store`, a token that was valid still counts while the store is gone or unreadable."""
        return await self._check(tokens.name_in(secret), lambda own: own.matches(secret), address, even_without_store)

    async def check_cookie(self, cookie: str, address: str) -> StoredToken:
        name, _, rest = cookie.partition(":")
        until = rest.partition(":")[0]
        is_current = until.isascii() and until.isdecimal() and len(until) < 15 and int(until) > time.time()

        def matches(stored: StoredToken) -> bool:
            return hmac.compare_digest(_cookie(stored, int(until)).encode(), cookie.encode(errors="replace"))

        return await self._check(name if is_current and NAME.fullmatch(name) else None, matches, address, True)

    def admit(self, token: Token) -> None:
        """Count a call against the token's rate."""
        self._calls.check(token.name)
        self._calls.charge(token.name, 1 / CALLS_PER_S)

    def charge(self, name: str, *, body_bytes: int = 0, cpu_s: float = 0.0) -> None:
        """Count what a call has sent, or the processor time that it has taken, against its token's rate."""
        self._calls.charge(name, body_bytes / BODY_BYTES_PER_S + cpu_s / CPU_SHARE)

    async def _check(
        self, name: str | None, matches: Callable[[StoredToken], bool], address: str, even_without_store: bool
    ) -> StoredToken:
        if name is None or self._config is None:
            raise _unauthorized(
                'the token is missing or cut short; send all that "tacl token create" printed, '
                'as "Authorization: Bearer TOKEN"'
            )
        read_s, stored = self._known.get(name.lower(), (-math.inf, None))
        if not (stored and matches(stored)):
            # Charged before the read, so that guesses that come all at once cannot queue up for the store.
            self._guesses.check(address)
            self._guesses.charge(address, 1 / WRONG_TOKENS_PER_S)
            stored = await self._read(self._config(), name, None)
            if stored and matches(stored):
                self._guesses.charge(address, -1 / WRONG_TOKENS_PER_S)
        elif time.monotonic() - read_s > TRUSTED_S:
            stored = await self._read(self._config(), name, stored if even_without_store else None)
        if not (stored and matches(stored)):
            raise _unauthorized("the token is wrong, or has been revoked")
        if stored.token.expires_s is not None and stored.token.expires_s <= time.time():
            raise _unauthorized(f'the token "{stored.token.name}" has expired')
        return stored

    async def _read(self, config: Config, name: str, fallback: StoredToken | None) -> StoredToken | None:
        def read() -> StoredToken | None:
            found = tokens.read(config, name)
            return fallback if found is None and fallback and tokens.folder_is_gone(config) else found

        began_s, stored, has_read = time.monotonic(), None, False
        with move_on_after(STORE_PATIENCE_S):
            try:
                stored, has_read = await to_thread.run_sync(read, limiter=self._threads), True
            except (OSError, TaclError):
                has_read = False
        if not has_read and fallback is None:
            why = 'the token cannot be checked, since the store cannot be read; see "tacl doctor"'
            raise HTTPException(why, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        if has_read and stored is None:
            self._known.pop(name.lower(), None)
        elif stored and stored is not fallback:
            self._known[name.lower()] = began_s, stored
        return stored if has_read else fallback


def bearer_token(header: str) -> str:
    """The token in an Authorization header."""
    scheme, _, secret = header.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def new_cookie(stored: StoredToken) -> str:
    """Proof of a login. It opens only the page, does not give the token away, and ends when the token is revoked."""
    return _cookie(stored, int(time.time()) + LOGIN_S)


def _cookie(stored: StoredToken, until_s: int) -> str:
    text = f"{stored.token.name}:{until_s}"
    return f"{text}:{hmac.new(stored.sha256.encode(), text.encode(), 'sha256').hexdigest()}"


def _unauthorized(why: str) -> HTTPException:
    return HTTPException(why, status_code=HTTPStatus.UNAUTHORIZED, headers={"WWW-Authenticate": "Bearer"})

"""The `[budget]` table: what the automatic trigger may spend, for the whole installation and for each team."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from tacl.config.section import Positive, Section
from tacl.core.units import Joules, Kilograms, Seconds

POOL = ""
_CALENDAR = ("day", "week", "month")


class Budget(Section, frozen=True, kw_only=True):
    """A limit for each period, in one of `energy`, `money` and `carbon`."""

    energy: Joules | None = None
    money: Positive | None = None
    carbon: Kilograms | None = None
    # A day, week or month of the calendar in UTC, or a duration that repeats from `since` on.
    per: str = "month"
    since: datetime | None = None

    def __post_init__(self) -> None:
        given = [amount for amount in (self.energy, self.money, self.carbon) if amount is not None]
        if len(given) > 1 or 0 in given:
            raise ValueError('give one of "energy", "money" and "carbon", with more than 0')
        if self.per.lower() in _CALENDAR:
            if self.since is not None:
                raise ValueError('"since" goes with a duration, such as per = "30d"')
            return
        try:
            length_s = Seconds(self.per)
        except ValueError:
            length_s = Seconds(0)
        if length_s < 1:
            raise ValueError(f'per = {self.per!r} is not "day", "week", "month" or a duration such as "30d"')

    @property
    def kind(self) -> Literal["energy", "money", "carbon"]:
        return "energy" if self.energy else "money" if self.money else "carbon"

    @property
    def limit(self) -> float:
        """The limit in joules, in the tariff's currency or in kilograms; 0 if there is none."""
        return float(self.energy or self.money or self.carbon or 0.0)

    def period_s(self, now_s: float) -> tuple[float, float]:
        """The start and the end of the period that holds this time."""
        if (per := self.per.lower()) not in _CALENDAR:
            length_s = float(Seconds(per))
            since_s = self.since.replace(tzinfo=self.since.tzinfo or UTC).timestamp() if self.since else 0.0
            start_s = since_s + (now_s - since_s) // length_s * length_s
            return start_s, start_s + length_s
        start = datetime.fromtimestamp(now_s, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        start -= timedelta({"day": 0, "week": start.weekday(), "month": start.day - 1}[per])
        end = (start + timedelta(32)).replace(day=1) if per == "month" else start + timedelta(7 if per == "week" else 1)
        return start.timestamp(), end.timestamp()


class BudgetConfig(Budget, frozen=True, kw_only=True):
    """The shared budget, which covers every model whose team has none of its own, and the teams' budgets."""

    teams: dict[str, Budget] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        for team, budget in self.teams.items():
            if not team or not budget.limit:
                raise ValueError(f'teams: {team!r} needs a name, and one of "energy", "money" and "carbon"')

    def owner(self, team: str | None) -> str | None:
        """The owner of the budget that covers a team's models: the team, POOL for the shared one, or None."""
        return team if team in self.teams else POOL if self.limit else None

    def of(self, owner: str) -> Budget:
        return self.teams.get(owner, self)

"""Why a model is or is not retrained by its automatic trigger, and where its budget stands."""

from collections.abc import Iterator

from tacl.core.domain import Value
from tacl.core.units import show_amount, show_duration, show_energy


class BudgetView(Value, frozen=True):
    """A budget's use in the current period. `unit` is None for joules, and `owner` is a team, or "" for the pool's."""

    owner: str
    unit: str | None
    limit: float
    automatic: float
    fixed: float
    reserved: float
    # What fixed triggers, submitted requests and tuning are expected to use in the rest of the period.
    expected_fixed: float
    left_s: float

    @property
    def name(self) -> str:
        return f'the budget of team "{self.owner}"' if self.owner else "the pool's budget"

    def show(self, amount: float) -> str:
        return show_energy(amount) if self.unit is None else show_amount(amount, self.unit)

    @property
    def alert(self) -> str:
        if self.fixed + self.expected_fixed <= self.limit:
            return ""
        return (
            f"fixed triggers, requests and tuning have taken {self.show(self.fixed)} and will take about "
            f"{self.show(self.fixed + self.expected_fixed)}, more than {self.name} of {self.show(self.limit)}; "
            "they go on, and nothing is retrained automatically; raise the budget, or loosen those triggers"
        )


class WorthView(Value, frozen=True):
    """The watcher's report on a model with an automatic trigger. It goes to Redis as "worth:MODEL"."""

    # One sentence: what it does, or waits for.
    verdict: str
    budget: BudgetView | None = None
    # An update is worth its cost when this is 1 or more.
    payoff: float | None = None
    # The cost of one update, and the model's demand on the budget. Other watchers need both to find the shared
    # threshold.
    update_cost: float | None = None
    demand: float = 0.0
    # The fraction by which an update is expected to lower the loss after `plain_s`, and how many updates that rests on.
    decay: float | None = None
    plain_s: float = 0.0
    measured_updates: int = 0
    # How much worse the live version last scored than a new one does.
    observed_excess: float | None = None

    def lines(self) -> Iterator[str]:
        yield f"{self.verdict[:1].upper()}{self.verdict[1:]}."
        if self.observed_excess is not None:
            yield f"The live version's last loss was {self.observed_excess:.1%} above that of a new version."
        elif self.payoff is not None:
            yield "The live version has no score yet, so it goes by its age."
        if self.decay is not None:
            count = self.measured_updates
            how = f"learnt from {count:,} update{'s' * (count != 1)}" if count else "a guess until one is measured"
            yield f"An update after {show_duration(self.plain_s)} lowers the loss by about {self.decay:.1%}: {how}."
        if own := self.budget:
            if self.update_cost is not None:
                yield f"An update costs about {own.show(self.update_cost)}."
            yield (
                f"Of {own.name}, {own.show(own.limit)}, automatic work has taken {own.show(own.automatic)} and "
                f"other work {own.show(own.fixed)}. It starts again in {show_duration(own.left_s)}."
            )

"""The prices that a report uses, as the config gives them."""

from collections.abc import Sequence

from tacl.config import Config
from tacl.core.domain import CARBON
from tacl.errors import TaclError
from tacl.views.history.records import LegRecord
from tacl.views.history.totals import Rates


def currency_of(legs: Sequence[LegRecord]) -> str | None:
    """The currency of the last of these legs that ran under a tariff in money."""
    return next((leg.unit for leg in reversed(legs) if leg.unit not in (None, CARBON)), None)


def rates_of(config: Config | None, legs: Sequence[LegRecord], from_s: float, to_s: float) -> Rates:
    """The prices for a report on this period. The currency is that of `[report.cost]`, or else that of these legs."""
    currency = currency_of(legs)
    if config is None or not (config.report.cost or config.report.carbon):
        return Rates(currency=currency)
    from tacl.config.tariff_files import known_prices

    tables = config.report.cost, config.report.carbon
    cost, carbon = (known_prices(table, config.path.parent, from_s, to_s) if table else None for table in tables)
    if cost and cost.unit == CARBON:
        raise TaclError(f"{config.path}: report.cost counts carbon; call that table [report.carbon]")
    if carbon and carbon.unit != CARBON:
        raise TaclError(f'{config.path}: report.carbon does not count carbon; give it a "unit" such as "g/kWh"')
    return Rates(cost, carbon, cost.unit if cost else currency)

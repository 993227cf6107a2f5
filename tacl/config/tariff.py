"""The `[tariff]` table: what a kWh costs, in money or in carbon."""

from tacl.config.section import Section


class TariffConfig(Section, frozen=True, kw_only=True):
    price: float | None = None

"""Draws the charts of the status page and of the simulator's report.

Python computes coordinates from 0 to 100, the macros in charts.html turn them into SVG that fits any width, and
charts.css colours it. A chart's size is bounded, however much data it shows.
"""

import jinja2

from tacl.core import units


def environment(package: str, folder: str) -> jinja2.Environment:
    """A Jinja environment for the templates in a package's folder.

    They may import charts.html, and all output is escaped.
    """
    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package, folder), jinja2.PackageLoader(__name__, ".")]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    made.filters |= {
        "duration": units.show_duration,
        "energy": units.show_energy,
        "power": units.show_power,
        "amount": units.show_amount,
        "count": "{:,}".format,
        "percent": "{:.0%}".format,
    }
    return made

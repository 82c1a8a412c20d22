"""A synthetic task with an interpretable alignment: converting written dates to ISO 8601."""

import datetime
import random

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_TEMPLATES = (
    "{day} {month} {year}",
    "{month} {day}, {year}",
    "{weekday}, {day} {month} {year}",
    "{weekday} {month} {day} {year}",
    "{year}, on {month} {day}",
)


def date_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Generates written dates and their ISO forms.

    Args:
        count: The number of pairs. Each is for a different day from 1900 to 2099.
        seed: Determines the days and their templates.

    Returns:
        Pairs such as `("March 7, 1985", "1985-03-07")`.
    """
    generator = random.Random(seed)
    ordinals = range(datetime.date(1900, 1, 1).toordinal(), datetime.date(2100, 1, 1).toordinal())
    pairs = []
    for date in map(datetime.date.fromordinal, generator.sample(ordinals, count)):
        template = generator.choice(_TEMPLATES)
        month = _MONTHS[date.month - 1]
        written_date = template.format(day=date.day, month=month, year=date.year, weekday=_WEEKDAYS[date.weekday()])
        pairs.append((written_date, date.isoformat()))
    return pairs

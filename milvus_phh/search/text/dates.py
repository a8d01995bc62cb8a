"""Dates and ranges of dates in a query's text."""

import calendar
import re
from collections.abc import Iterator
from typing import NamedTuple

from milvus_phh.search.text.sentence import Span

FIRST_YEAR, LAST_YEAR = 1800, 2099
ALL_YEARS = tuple(map(str, range(FIRST_YEAR, LAST_YEAR + 1)))
# `calendar.month_name` would depend on the locale.
_MONTH_NAMES = [month.name.lower() for month in calendar.Month]
_MONTH_BY_NAME = {name[:length]: index + 1 for index, name in enumerate(_MONTH_NAMES) for length in (3, 4, 9)}

_YEAR_DIGITS = r"(?:1[89]|20)[0-9]{2}"
_YEAR, _NAME = rf"(?P<year>{_YEAR_DIGITS})", rf"(?P<name>{'|'.join(_MONTH_BY_NAME)})\.?"
_MONTH, _DAY = r"(?P<month>[0-9]{1,2})", r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_FORMATS = (
    rf"{_YEAR}[-/.:]{_MONTH}[-/.:]{_DAY}",
    rf"{_YEAR}年(?:{_MONTH}月(?:{_DAY}日)?)?",
    rf"{_DAY}(?P<separator>[-/.]){_MONTH}[-/.]{_YEAR}",
    rf"{_DAY}\.?[ -](?:of )?{_NAME},?[ -]{_YEAR}",
    rf"{_NAME} {_DAY},? {_YEAR}",
    rf"{_NAME},? (?:of )?{_YEAR}",
    rf"{_YEAR} {_NAME}",
    rf"{_YEAR}-(?P<last_year>{_YEAR_DIGITS})",
    rf"{_YEAR}[-/]{_MONTH}",
    rf"{_MONTH}[-/.]{_YEAR}",
    _YEAR,
)
_PATTERNS = [
    re.compile(
        rf"(?<![\w/.:])(?<!\w-)(?:(?P<bound>before|after|since|until|between) )?{form}(?!\w|[-/.:]\w)", re.I | re.A
    )
    for form in _FORMATS
]


class DatePhrase(NamedTuple):
    span: Span
    dates: tuple[str, ...]
    """The ISO years, months or days that it may mean."""
    bound: str | None = None
    """The word before it: "before", "after", "since", "until" or "between"."""
    last_date: str | None = None
    """The end of a range that starts at `dates[0]`."""

    @property
    def label(self) -> str:
        if self.last_date:
            return f"{self.dates[0]} to {self.last_date}"
        return f"{self.bound} {self.dates[0]}" if self.is_bound else " or ".join(self.dates)

    @property
    def groups(self) -> list[tuple[str, ...]]:
        """A matching record's year, month or day is in each of these."""
        if self.last_date:
            first, last = sorted([self.dates[0], self.last_date])
            return [_expand_bound("since", first), _expand_bound("until", last)]
        return [_expand_bound(self.bound, self.dates[0]) if self.bound and self.is_bound else self.dates]

    @property
    def is_bound(self) -> bool:
        return self.bound not in (None, "between") and not self.last_date

    @property
    def is_year(self) -> bool:
        """Whether it is only a number, which may mean something else."""
        return self.label.isdigit()


def find_date_phrases(text: str) -> list[DatePhrase]:
    """Return the dates and ranges in `text`, in order."""
    single_phrases, phrases = list[DatePhrase](), list[DatePhrase]()
    for phrase in _iter_matches(text):
        if not any(
            other.span.start < phrase.span.end and phrase.span.start < other.span.end for other in single_phrases
        ):
            single_phrases.append(phrase)
    for phrase in sorted(single_phrases):
        gap = text[phrases[-1].span.end : phrase.span.start].strip().lower() if phrases else None
        if (
            (gap == "-" and text[phrase.span.start - 1] == " ")
            or gap in ("to", "–")
            or (gap == "and" and phrases[-1].bound == "between")
            or (gap, phrase.bound) == ("", "until")
        ):
            first = phrases.pop()
            phrase = DatePhrase(Span(first.span.start, phrase.span.end), first.dates, last_date=phrase.dates[0])
        phrases.append(phrase)
    return phrases


def _iter_matches(text: str) -> Iterator[DatePhrase]:
    """Yield the most precise formats first. Later matches may overlap earlier ones."""
    for match in (match for pattern in _PATTERNS for match in pattern.finditer(text)):
        groups = {name: value.lower() for name, value in match.groupdict().items() if value}
        if dates := _parse_dates(groups):
            yield DatePhrase(Span(*match.span()), dates, groups.get("bound"), groups.get("last_year"))


def _parse_dates(groups: dict[str, str]) -> tuple[str, ...]:
    """Return the valid readings in ISO form. 05/06/2019 has two."""
    year, month = groups["year"], _MONTH_BY_NAME.get(groups.get("name", "")) or groups.get("month")
    if month is None:
        return (year,)
    if "day" not in groups:
        return (f"{year}-{int(month):02}",) if 1 <= int(month) <= 12 else ()
    readings = [(int(month), int(groups["day"]))]
    if groups.get("separator", ".") != ".":
        readings.append(readings[0][::-1])
    valid_readings = (pair for pair in readings if 1 <= pair[0] <= 12 and 1 <= pair[1] <= 31)
    return tuple(dict.fromkeys(f"{year}-{month:02}-{day:02}" for month, day in valid_readings))


def _expand_bound(bound: str, date: str) -> tuple[str, ...]:
    """Return the other years, the other months of its year and the other days of its month, on one side of `date`."""
    months = [f"{date[:4]}-{month:02}" for month in range(1, 13)]
    days = [f"{date[:7]}-{day:02}" for day in range(1, 32)]
    others = [other for other in (*ALL_YEARS, *months, *days) if len(other) <= len(date) and not date.startswith(other)]
    is_earlier = bound in ("before", "until")
    return (*(other for other in others if (other < date) == is_earlier), *[date] * (bound in ("since", "until")))

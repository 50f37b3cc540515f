"""Dates as people and spreadsheets spell them."""

import re
from datetime import UTC, datetime, time
from typing import NamedTuple

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
#: Two-digit years below this are 20xx, and the rest 19xx.
_CENTURY_PIVOT = 40

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_NAME = r"(?P<month>[a-z]{3,9})"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_GAP = r"[-/., ]{1,2}"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r"\s?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _TIME)
    for date in (
        r"(?P<year>\d{4})(?P<mark>[-/.:])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        # 1.2.10 and 01-02-03 are more often codes than dates, so these need a longer form.
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
        r"(?P<day>\d\d?)(?P<either>-)(?P<month>\d\d?)-(?P<year>\d{4})",
        r"(?P<day>\d\d?)(?P<either>/)(?P<month>\d\d?)/" + _YEAR,
        _DAY + _GAP + _NAME + _GAP + _YEAR,
        _NAME + _GAP + _DAY + _GAP + _YEAR,
        r"(?P<year>\d{4})" + _GAP + _NAME + _GAP + _DAY,
    )
]


class DateReadings(NamedTuple):
    """What a text means under each convention; None where it is no date."""

    day_first: datetime | None
    month_first: datetime | None


def read_date(text: str) -> DateReadings:
    """Both readings of a date, which differ only for the likes of 01/02/2004.

    A time with a zone is converted to UTC.
    """
    text = text.lower()
    match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)
    if match is None:
        return DateReadings(None, None)
    day = int(match["day"])
    month = int(match["month"]) if match["month"].isdecimal() else _MONTHS.get(match["month"], 0)
    day_first = _moment(match, month, day)
    swaps = "either" in match.re.groupindex
    return DateReadings(day_first, _moment(match, day, month) if swaps else day_first)


def _moment(match: re.Match[str], month: int, day: int) -> datetime | None:
    year = int(match["year"])
    if len(match["year"]) == 2:
        year += 2000 if year < _CENTURY_PIVOT else 1900
    try:
        moment = datetime(year, month, day)
        if match["hour"]:
            moment = datetime.combine(moment, _time(match))
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def _time(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    zone = match["zone"] or ""
    return time.fromisoformat(f"{hour:02}{match['rest']}{'Z' if zone.isalpha() else zone}")

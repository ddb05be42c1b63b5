"""When scheduled mail is due. Times are in seconds since the epoch."""

import time
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from ..._values._errors import ConfigError

LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def time_of(at: object) -> float:
    """A time that has passed counts as now, so that it overtakes no earlier mail."""
    now = time.time()
    if isinstance(at, timedelta):
        due = now + at.total_seconds()
    elif isinstance(at, datetime) and at.utcoffset() is not None:
        due = at.timestamp()
    else:
        raise ConfigError(f"at must be a timedelta, or a datetime with a time zone, not {at!r:.80}")
    if due > LATEST:
        raise ConfigError(f"at must be before the year 9999, not {at}")
    return max(due, now)


def zone_of(timezone: object) -> tzinfo:
    if timezone is None or timezone == "UTC":
        return UTC
    try:
        return zoneinfo.ZoneInfo(timezone)  # type: ignore[arg-type]
    except (KeyError, ValueError, TypeError, OSError):
        raise ConfigError(f"unknown timezone {timezone!r:.80}: write a name such as 'Europe/Oslo'") from None


def cron_times(cron: object, timezone: object, after: float) -> Iterator[float]:
    from cronsim import CronSim, CronSimError

    wanted = "write the minute, hour, day, month and weekday, as in '0 8 * * 1-5'"
    if not isinstance(cron, str) or len(cron) > 1024:
        raise ConfigError(f"cron must be a short string: {wanted}")
    start = datetime.fromtimestamp(after, zone_of(timezone))
    try:
        moments = CronSim(cron, start)
    except (CronSimError, ValueError) as error:
        raise ConfigError(f"cron {cron!r:.80} is not valid ({error}): {wanted}") from None
    # In the hour that repeats when clocks go back, the library gives that hour's first pass, which is over.
    return (due for moment in moments if (due := moment.timestamp()) > after)


def first_cron_time(cron: object, timezone: object, after: float) -> float:
    if (due := next(cron_times(cron, timezone, after), None)) is None:
        raise ConfigError(f"cron {cron!r:.80} names no day that exists")
    return due


def in_words(due: float, zone: tzinfo = UTC, *, exact: bool = False) -> str:
    text = datetime.fromtimestamp(due, zone).isoformat(timespec="milliseconds" if exact else "seconds")
    return text.replace("+00:00", "Z")

"""The state of production at a glance."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from afterrun.api.trends import Trend, trends_of
from afterrun.errors import AfterrunError
from afterrun.store import summaries
from afterrun.store.database import Database
from afterrun.store.summaries import Release, Shift, TrafficExtent, TrendQuery, Volume

PERIOD_OF_DAYS = {1: "hour", 7: "day", 30: "day", 90: "day", 365: "week"}


@dataclass
class Traffic:
    extent: TrafficExtent
    days: int
    """Back from the latest transcript."""
    period: str
    since: datetime | None
    volumes: list[Volume]
    untimed: int
    """Transcripts with no time, such as those of chat logs. They count in any stretch."""
    trends: list[Trend]
    totals: list[Trend]
    """To be summed. Unlike `trends`, they have the grades with no time too."""
    releases: list[tuple[Release, list[Shift]]]


def traffic_of(database: Database, service: str | None, days: int | None) -> Traffic:
    """With no `days`, a new project is shown by the hour."""
    extent = summaries.extent(database, service)
    age = extent.latest - extent.first if extent.first and extent.latest else timedelta()
    days = days or (1 if age < timedelta(1) else 30)
    if days not in PERIOD_OF_DAYS:
        raise AfterrunError(f"days is one of {', '.join(map(str, PERIOD_OF_DAYS))}. Choose one.")
    period, since = PERIOD_OF_DAYS[days], extent.latest and extent.latest - timedelta(days)
    releases = summaries.releases(database, service, since)
    volumes = summaries.volumes(database, service, since, period)
    untimed = sum(volume.transcripts for volume in volumes if not volume.start)
    trends = _trends(database, TrendQuery(period, days, service)) if since else []
    return Traffic(
        *(extent, days, period, since, volumes, untimed, trends),
        # Any split but one by time or by service would do.
        _trends(database, TrendQuery("model", days, service)) if untimed else trends,
        [(release, _shifts(release)) for release in releases],
    )


def _trends(database: Database, chosen: TrendQuery) -> list[Trend]:
    try:
        return trends_of(database, chosen)
    except AfterrunError:  # nothing of this service is graded yet
        return []


def _shifts(release: Release) -> list[Shift]:
    old, new = release.before, release.after
    return [Shift(p, old.get(p), new.get(p)) for p in old | new if old.get(p) != new.get(p)]

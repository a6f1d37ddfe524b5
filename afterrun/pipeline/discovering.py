"""Runs discovery over one store, in steps that a command or a server's background job can take.

The steps are to mine a service's patterns, to scan its runs, and to rank. Each works out from the
store what is left to do, so any of them can be repeated or interrupted.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from math import log

from afterrun.discovery import jobs
from afterrun.discovery.accepting import mark_accepted
from afterrun.discovery.detectors import QUOTE_USERS
from afterrun.discovery.grouping import assign_groups
from afterrun.discovery.ranking import Ranker
from afterrun.discovery.topics import TopicModel
from afterrun.errors import AfterrunError, suggest
from afterrun.model.findings import (
    Coverage,
    Decision,
    Finding,
    Mining,
    RisingFinding,
    RunFindings,
    Traffic,
)
from afterrun.model.run_facts import RunFacts
from afterrun.model.values import Json
from afterrun.pipeline.discovery_workers import in_jobs, run_all, workers_for
from afterrun.pipeline.live_setup import LiveSetup, ProjectSetup
from afterrun.pipeline.rises import mark_rises
from afterrun.store import findings, scans
from afterrun.store.database import Database
from afterrun.store.metadata import read_metadata, write_metadata
from afterrun.store.readings import drop_checklists, drop_guesses, prompt_rules
from afterrun.store.rows import Columns
from afterrun.store.samples import Timeline

_ALL_SERVICES = "discovers all services"
_SMALL_SERVICE = 2000
"""Up to so many runs, everything is worked out afresh after any change."""
_LARGE_STORE = 20_000
_GROWTH_WHEN_ASKED, _GROWTH = 0.1, 0.25
"""The share of new runs at which `discover`, and else the background, mines again."""
_GROWTH_TO_RANK_ALL = 1.1
_RANKING_SAMPLE = 5000
_SCANS_A_STEP, _SCANS_A_BACKGROUND_STEP = 10_000, 2000


class Discovery:
    """Keeps a store's patterns, scans, findings and suspicions."""

    def __init__(self, database: Database, setup: LiveSetup) -> None:
        self._database, self._setup = database, setup
        # Callers at the same time share the work. A decision need not wait for a mining.
        self._scanning, self._ranking = threading.RLock(), threading.Lock()
        self._caught_up_with: object = None
        self._is_awaited = False
        """Whether a `discover` is under way, for which the background then uses every core too."""

    def mine(self, service: str | None, asked: bool) -> bool:
        """Mine one service, or all, where enough has changed. Return whether any has patterns.

        Unless the user `asked`, it leaves out the services that `discover` has never been run on.
        """
        self._is_awaited |= asked
        if asked or self._has_mined():
            self._mine(service, asked, self._setup.current(), in_background=False)
        return self._has_mined()

    def scan(self, service: str | None) -> int:
        """Scan some of the waiting runs, and return how many."""
        return self._scan(service, self._setup.current(), in_background=False)

    def rank(self, service: str | None = None) -> None:
        """Bring the findings and the suspicions up to date with the scans, labels and decisions."""
        self._is_awaited = False
        with self._ranking:
            for mining in self._minings(service):
                self._rank(mining)

    def keep_up(self) -> tuple[bool, float]:
        """Take the next step in the background.

        Return whether more is to be done, and the seconds that it took. Those leave out mining,
        which gets rarer as a store grows.
        """
        if not self._has_mined():
            return False, 0
        started, setup = time.monotonic(), self._setup.last_good()
        state, has_more = (scans.fingerprint(self._database), setup), False
        if state != self._caught_up_with:
            started += self._mine(None, False, setup, in_background=True)
            # New runs do not wait until all the old ones are checked against new patterns.
            new = self._scan(None, setup, in_background=True, only_new=True)
            has_more = self._scan(None, setup, in_background=True) >= _SCANS_A_BACKGROUND_STEP
            if not has_more:
                self.rank()
                self._caught_up_with = state
            elif 0 < new < _SCANS_A_BACKGROUND_STEP:  # More may be a service's first scan.
                self._rank_new_runs()
        return has_more, time.monotonic() - started

    @contextmanager
    def forgetting(self, ids: list[str]) -> Iterator[None]:
        """Drop what may quote these runs, and mine nothing until the block has deleted them.

        No list knows every name, so a service loses all that holds its users' words. It is then
        due to be mined again.
        """
        database = self._database
        with self._scanning:
            minings = findings.load_minings(database)
            for service in scans.services_of(database, ids) & minings.keys():
                mining = minings[service]
                drop_checklists(database, service, ids)
                drop_guesses(database, [*TopicModel(mining.topics).words])
                kept = [one for one in mining.patterns if one.kind not in QUOTE_USERS]
                mining = replace(mining, patterns=kept, topics=None, basis="")
                findings.save_mining(database, mining)
                with self._ranking:  # a finding repeats its pattern
                    self._rank(mining)
            yield

    def coverage(self) -> list[Coverage]:
        minings = findings.load_minings(self._database)
        services = scans.services(self._database)
        return [scans.coverage(self._database, one, minings.get(one)) for one in services]

    def findings(self, examples: int, service: str | None = None) -> list[Finding]:
        found = findings.load_groups(self._database, examples)
        return self._as_listed([one for one in found if service in (None, one.service)])

    def rising(self) -> list[RisingFinding]:
        """Return one finding that has appeared or grown from each group that is still open."""
        groups = [[top, *top.related] for top in self.findings(0) if top.decision == "open"]
        return [
            RisingFinding(one.id, one.service, one.sentence, one.rise, [m.id for m in group])
            for group in groups
            if (one := next((member for member in group if member.rise), None)) and one.rise
        ]

    def finding(self, prefix: str, limit: int, offset: int) -> Finding:
        return self._as_listed([findings.load_finding(self._database, prefix, limit, offset)])[0]

    def findings_in(self, transcript_id: str) -> RunFindings:
        self._as_listed((found := findings.findings_in(self._database, transcript_id)).findings)
        return found

    def decide(self, prefix: str, decision: Decision) -> Finding:
        finding = self.finding(prefix, 0, 0)
        findings.save_decision(self._database, finding.id, decision)
        self.rank(finding.service)
        return self.finding(finding.id, 0, 0)

    def is_large(self) -> bool:
        """Return whether ranking every run takes too long to wait for at each click."""
        minings = findings.load_minings(self._database).values()
        return sum(mining.traffic.runs for mining in minings) > _LARGE_STORE

    def _has_mined(self) -> bool:
        return bool(self._database.rows("SELECT key FROM internal.minings LIMIT 1"))

    def _minings(self, service: str | None) -> list[Mining]:
        found = findings.load_minings(self._database).values()
        return [mining for mining in found if service in (None, mining.service)]

    def _as_listed(self, found: list[Finding]) -> list[Finding]:
        """Mark the findings that afterrun.yaml has a grader for, unless that file is broken."""
        if found:
            with suppress(AfterrunError):
                every = [one for leader in found for one in (leader, *leader.related)]
                mark_accepted(every, self._setup.last_good().graders)
        return found

    # Mining

    def _mine(
        self, only: str | None, asked: bool, setup: ProjectSetup, in_background: bool
    ) -> float:
        """Mine the services that are due, and return the seconds that their mining took."""
        database, seconds = self._database, 0.0
        with self._scanning:
            services, minings = scans.services(database), findings.load_minings(database)
            if only is not None and only not in services:
                advice = suggest(only, [one for one in services if one])
                raise AfterrunError(f"no recorded run is of the service {only}. {advice}")
            takes_all = bool(read_metadata(database, _ALL_SERVICES))
            if asked and only is None and services and not takes_all:
                write_metadata(database, _ALL_SERVICES, True)
            for service in services if only is None else [only]:
                if not ((last := minings.get(service)) or asked or takes_all):
                    continue
                timeline = Timeline(database, service, last.first_mined_at if last else time.time())
                traffic = timeline.traffic(last.traffic.latest if last else None)
                if not last or last.basis != _basis(setup) or _is_due(last.traffic, traffic, asked):
                    started = time.monotonic()
                    self._mine_service(timeline, traffic, last, setup, in_background)
                    seconds += time.monotonic() - started
        return seconds

    def _mine_service(
        self,
        timeline: Timeline,
        traffic: Traffic,
        last: Mining | None,
        setup: ProjectSetup,
        in_background: bool,
    ) -> None:
        service, basis = timeline.service, _basis(setup)
        # Workers start while the sample is read. A server keeps scikit-learn out of its own memory.
        workers = 1 if in_background else workers_for(traffic.runs, setup, in_background)
        releases = [release.moment for release in timeline.releases()]
        sample = timeline.sample(releases)
        both: list[Callable[[], tuple[Json, list[str]]]] = [
            partial(jobs.mine_patterns, sample, setup.rules, releases, last),
            partial(jobs.mine_topics, sample, setup.rules, last),
        ]
        (patterns, errors), (topics, more_errors) = run_all(both, setup, workers)
        problems = sorted({*errors, *more_errors})
        # What someone decided on stays as it was, so that its group can still be told.
        decisions = findings.load_decisions(self._database)
        earlier = last.patterns if last else []
        decided = [one for one in earlier if decisions.get(one.id_in(service), "open") != "open"]
        patterns = list({one.id_in(service): one for one in (*patterns, *decided)}.values())
        checks = _digest(basis, sorted(map(repr, patterns)), topics)
        findings.save_mining(
            self._database,
            Mining(
                *(service, patterns, topics, problems, checks, basis, traffic),
                *(time.time(), timeline.first_mined_at),
            ),
        )

    # Scanning

    def _scan(
        self, service: str | None, setup: ProjectSetup, in_background: bool, only_new: bool = False
    ) -> int:
        limit, done = _SCANS_A_BACKGROUND_STEP if in_background else _SCANS_A_STEP, 0
        with self._scanning:
            for mining in self._minings(service):
                waiting = scans.waiting(self._database, mining, limit - done, only_new)
                with waiting as (count, documents):
                    workers = workers_for(count, setup, in_background and not self._is_awaited)
                    each = (
                        partial(jobs.scan_documents, some, setup.rules, mining)
                        for some in in_jobs(documents)
                    )
                    rows: Columns = {"transcript_id": []}
                    for some in run_all(each, setup, workers):
                        for name, column in some.items():
                            rows.setdefault(name, []).extend(column)
                scans.save_by_run(self._database, "scans", rows)
                done += count
        return done

    # Ranking

    def ranker(self, service: str | None) -> tuple[Ranker, list[RunFacts]]:
        """Return the service's ranker, and the sample of runs that it has learned from."""
        groups = findings.load_groups(self._database, 0)
        found = [one for top in groups if top.service == service for one in (top, *top.related)]
        runs = scans.run_facts(self._database, service, _RANKING_SAMPLE)
        return Ranker(found, runs), runs

    def _tally(self, mining: Mining, decisions: dict[str, Decision]) -> list[Finding]:
        """Return the service's findings, with their counts and decisions."""
        patterns = [*mining.patterns, *prompt_rules(self._database, mining.service)]
        found = findings.tally(self._database, mining.service, patterns)
        for one in found:
            one.decision = decisions.get(one.id, "open")
        return self._as_listed(found)

    def _rank(self, mining: Mining) -> None:
        database, service = self._database, mining.service
        decisions = findings.load_decisions(database)
        found = self._tally(mining, decisions)
        decided = {one.id for one in found if one.id in decisions or one.decision != "open"}
        overlaps = findings.overlaps(database, [one.id for one in found])
        # The ranker must know what is dismissed, and its scores then choose the other leaders.
        assign_groups(found, overlaps, decided)
        timeline = Timeline(database, service, mining.first_mined_at)
        mark_rises(found, timeline, mining.version, len(mining.patterns))
        runs = scans.run_facts(database, service, _RANKING_SAMPLE)
        ranker = Ranker(found, runs)
        for one in found:
            one.score = ranker.scores.get(one.id, 0)
        assign_groups([one for one in found if one.decision != "dismissed"], overlaps, decided)
        ranking = _ranking_version(mining, found, runs, scans.count(database, service))
        self._save_suspicions(service, ranker, ranking)
        findings.save_findings(database, service, found)

    def _rank_new_runs(self) -> None:
        """Give runs their first suspicion, by the findings as they were last ranked."""
        with self._ranking:
            for mining in self._minings(None):
                self._save_suspicions(mining.service, self.ranker(mining.service)[0], None)

    def _save_suspicions(self, service: str | None, ranker: Ranker, ranking: str | None) -> None:
        for some, stamps in scans.unranked(self._database, service, ranking):
            ids, suspicions = [run.id for run in some], ranker.suspicions(some)
            rows: Columns = {"transcript_id": ids, "suspicion": suspicions, "stamp": stamps}
            scans.save_by_run(self._database, "suspicions", rows)


def _basis(setup: ProjectSetup) -> str:
    return f"{version('afterrun')} {setup.rules_version}"


def _is_due(then: Traffic, now: Traffic, asked: bool) -> bool:
    """Return whether enough has changed to mine again, after which every run is scanned again."""
    if now.fingerprint == then.fingerprint:
        return False
    if asked and (now.runs <= _SMALL_SERVICE or now.latest_release != then.latest_release):
        return True
    changed = max(abs(now.runs - then.runs), now.since_mining)
    return changed >= then.runs * (_GROWTH_WHEN_ASKED if asked else _GROWTH)


def _ranking_version(
    mining: Mining, found: Sequence[Finding], runs: Sequence[RunFacts], count: int
) -> str:
    """Return a text that changes when old runs' suspicions should be worked out again.

    A few new runs move the weights too little for that, unless the service is small.
    """
    is_small = count <= _SMALL_SERVICE
    return _digest(
        mining.version,
        [(one.id, one.decision, one.rise is None) for one in found],
        sorted({grader for run in runs for grader in run.failed}),
        [run for run in runs if is_small or (run.label, run.feedback) != (None, None)],
        int(log(count or 1, _GROWTH_TO_RANK_ALL)),
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]

"""What a producer counts for dlqd: the jobs that it published, and the jobs that throttles held back."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ._leases import Job, Lease, Scope

Outcome = Literal["deferred", "delayed", "parked", "refused"]

# Job types beyond this limit are counted without a name. Queues beyond twice this limit are not counted.
MAX_KINDS = 1000
# The weight of the latest second in the moving average of a pace.
PACE_WEIGHT = 0.2
# A kind of job is forgotten when its pace, in jobs a second, falls below this.
FORGOTTEN_PACE = 0.001
# With nothing to count, a throttle is still reported this often, so that dlqd knows that this process listens.
HEARTBEAT_SECONDS = 5
# The entries in one report. This keeps a report under dlqd's limit of 64 KiB.
MAX_ENTRIES = 150
# The limit on the queues and throttles that are remembered, and on the events kept while dlqd cannot be reached.
MAX_REMEMBERED = 5000


@dataclass
class Kind:
    """The jobs of one queue, type and version."""

    unreported: int = 0
    pace: float = 0


class Throughput:
    """Counts published jobs. dlqd needs the counts to work out what share of jobs fail."""

    def __init__(self, now: float) -> None:
        self._kinds: dict[Job, Kind] = {}
        self._unsent: list[dict[str, Any]] = []
        self._last_taken = now

    def add(self, job: Job) -> None:
        if job not in self._kinds and len(self._kinds) >= MAX_KINDS:
            job = Job(job.queue)
        if job in self._kinds or len(self._kinds) < 2 * MAX_KINDS:
            self._kinds.setdefault(job, Kind()).unreported += 1

    def pace(self, lease: Lease) -> float:
        """The jobs a second that a lease covers."""
        return sum(kind.pace for job, kind in self._kinds.items() if lease.covers(job))

    def take(self, now: float) -> list[dict[str, Any]]:
        """Returns the events that have not been sent yet, and starts a new count."""
        seconds = max(now - self._last_taken, 0.001)
        self._last_taken = now
        events = self._unsent
        self._unsent = []
        for job, kind in list(self._kinds.items()):
            if kind.unreported:
                events.append(
                    {"type": "throughput", "queue": job.queue, "job_type": job.job_type, "count": kind.unreported}
                )
            weight = PACE_WEIGHT if kind.pace else 1
            kind.pace += weight * (kind.unreported / seconds - kind.pace)
            kind.unreported = 0
            if kind.pace < FORGOTTEN_PACE:
                del self._kinds[job]
        return events

    def put_back(self, events: list[dict[str, Any]], epoch_seconds: float) -> None:
        """Keeps events that could not be sent. They carry their time, or they would pass for a burst of jobs."""
        self._unsent = [{"at": epoch_seconds, **event} for event in events[-MAX_REMEMBERED:]]


class HeldJobs:
    """Counts held jobs by throttle, for `POST /v1/throttles/report`."""

    def __init__(self) -> None:
        self._queues: set[str] = set()
        self._unsent: dict[Scope, Counter[str]] = {}
        self._last_heartbeats: dict[Scope, float] = {}

    def use_queue(self, queue: str) -> None:
        """Notes that this process publishes to a queue, and so listens to its throttles."""
        if len(self._queues) < MAX_REMEMBERED:
            self._queues.add(queue)

    def count(self, scope: Scope, outcome: Outcome, jobs: int = 1) -> None:
        if scope in self._unsent or len(self._unsent) < MAX_REMEMBERED:
            self._unsent.setdefault(scope, Counter())[outcome] += jobs

    def take(self, leases: list[Lease], now: float) -> list[dict[str, Any]]:
        """Returns the entries of the next report. `leases` are those in force."""
        scopes = [lease.scope for lease in leases if lease.queue in self._queues]
        self._last_heartbeats = {scope: self._last_heartbeats.get(scope, -math.inf) for scope in scopes}
        for scope in scopes:
            if now - self._last_heartbeats[scope] >= HEARTBEAT_SECONDS:
                self._last_heartbeats[scope] = now
                self._unsent.setdefault(scope, Counter())
        entries = []
        for scope in list(self._unsent)[:MAX_ENTRIES]:
            counts = self._unsent.pop(scope)
            entries.append(scope._asdict() | {outcome: counts[outcome] for outcome in get_args(Outcome)})
        return entries

    def put_back(self, entries: list[dict[str, Any]]) -> None:
        """Keeps the counts of a report that could not be sent."""
        for entry in entries:
            scope = Scope(*(entry[field] for field in Scope._fields))
            for outcome in get_args(Outcome):
                self.count(scope, outcome, entry[outcome])

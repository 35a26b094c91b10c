"""Jobs, and the leases that dlqd publishes. A lease says what share of some jobs to let through, for a limited time."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Job:
    """What a throttle is matched against. The names must be those that dlqd shows for the job's dead letters."""

    queue: str
    job_type: str | None = None
    version: str | None = None


class Scope(NamedTuple):
    """The jobs that a lease is for. It stays the same while the lease is renewed or changes its share."""

    source: str
    queue: str
    job_type: str | None
    version: str | None


@dataclass(frozen=True)
class Lease:
    """One entry of `GET /v1/throttles`. A `job_type` or `version` of None means all."""

    source: str
    queue: str
    job_type: str | None
    version: str | None
    admit: float
    ttl_seconds: float
    reason: str

    @property
    def scope(self) -> Scope:
        return Scope(self.source, self.queue, self.job_type, self.version)

    def covers(self, job: Job) -> bool:
        """Whether the lease applies to a job. dlqd calls the type of a job that has none "unknown"."""
        return (
            self.queue == job.queue
            and self.job_type in (None, job.job_type or "unknown")
            and self.version in (None, job.version)
        )


def parse_leases(body: str | bytes) -> list[Lease]:
    """Reads the body of `GET /v1/throttles`. Raises ValueError for anything else, such as a proxy's error page."""
    answer = json.loads(body)
    entries = answer.get("throttles") if isinstance(answer, dict) else None
    if not isinstance(entries, list) or not all(map(_is_lease, entries)):
        raise ValueError("its answer is not a list of throttles")
    return [
        Lease(
            source=entry["source"],
            queue=entry["queue"],
            job_type=entry.get("job_type"),
            version=entry.get("version"),
            admit=entry["admit"],
            ttl_seconds=entry["ttl_seconds"],
            reason=entry.get("reason", ""),
        )
        for entry in entries
    ]


def _is_lease(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    has_names = all(isinstance(entry.get(key), str) for key in ("source", "queue"))
    numbers: list[Any] = [entry.get("admit"), entry.get("ttl_seconds")]
    return has_names and all(isinstance(number, int | float) and 0 <= number < math.inf for number in numbers)

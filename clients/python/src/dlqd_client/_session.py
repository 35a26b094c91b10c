"""One process's exchange with dlqd. Two background threads follow the leases and send the reports.

Guarded calls read and write only what is in memory here, so no job waits for a request.
"""

import json
import random
import threading
import time
import uuid
from collections.abc import Callable
from urllib.parse import quote

from ._connection import Connection, RefusedRequest
from ._counts import HeldJobs, Outcome, Throughput
from ._gates import Gates
from ._leases import Job, Lease, parse_leases

# The length of a long poll. It is under the idle timeout of most proxies.
POLL_SECONDS = 25
POLL_TIMEOUT_SECONDS = 35
# The pause between polls, so that a server that answers at once cannot cause a busy loop.
POLL_GAP_SECONDS = 0.05
# The first jobs wait this long for dlqd's first answer. Otherwise a short script would never be throttled.
FIRST_ANSWER_SECONDS = 0.25
REPORT_INTERVAL_SECONDS = 1
REPORT_TIMEOUT_SECONDS = 5
# The last report holds up the process's exit for about this long at most.
LAST_REPORT_TIMEOUT_SECONDS = 1


class Session:
    """All its methods are safe to call from any thread."""

    def __init__(self, connection: Connection, source: str | None, warn: Callable[[str], None]) -> None:
        self._connection = connection
        self._source = source
        self._warn = warn
        self._id = str(uuid.uuid4())
        self._lock = threading.Lock()
        self._throughput = Throughput(time.monotonic())
        self._held_jobs = HeldJobs()
        self._gates = Gates(self._throughput.pace)
        self._closed = threading.Event()
        self._has_polled = False
        self._started_at = time.monotonic()
        # The paths whose latest request failed.
        self._failing: set[str] = set()

    def start(self) -> None:
        for loop in (self._follow_leases, self._keep_reporting):
            threading.Thread(target=loop, name="dlqd-client", daemon=True).start()

    def is_starting(self) -> bool:
        """Whether it is worth waiting a moment for dlqd's first answer."""
        return not self._has_polled and time.monotonic() - self._started_at < FIRST_ANSWER_SECONDS

    def leases(self) -> list[Lease]:
        with self._lock:
            return self._gates.leases(time.monotonic())

    def offer(self, job: Job) -> Lease | None:
        """Returns the lease that holds a new job back, or None if it passes."""
        with self._lock:
            self._held_jobs.use_queue(job.queue)
            return self._gates.offer(job, time.monotonic())

    def retry(self, job: Job) -> Lease | None:
        """As `offer`, for a job that is waiting."""
        with self._lock:
            return self._gates.retry(job, time.monotonic())

    def count_published(self, job: Job) -> None:
        with self._lock:
            self._throughput.add(job)

    def count_held(self, lease: Lease, outcome: Outcome) -> None:
        with self._lock:
            self._held_jobs.count(lease.scope, outcome)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._gates.update([], time.monotonic())
        self._report(LAST_REPORT_TIMEOUT_SECONDS)

    def _follow_leases(self) -> None:
        revision = ""
        while not self._closed.is_set():
            query = f"?producer={self._id}&wait={POLL_SECONDS}&after={quote(revision)}"
            try:
                answer = self._connection.request("/v1/throttles" + query, POLL_TIMEOUT_SECONDS)
                leases = [lease for lease in parse_leases(answer.body) if self._source in (None, lease.source)]
                with self._lock:
                    self._gates.update([] if self._closed.is_set() else leases, time.monotonic())
                revision = answer.revision
                self._failing.discard("/v1/throttles")
            except Exception as error:  # noqa: BLE001 - No failure may end this thread.
                revision = ""
                self._note_failure("/v1/throttles", error)
            self._has_polled = True
            self._closed.wait(POLL_GAP_SECONDS if revision else 0.5 + random.random())

    def _keep_reporting(self) -> None:
        while not self._closed.wait(REPORT_INTERVAL_SECONDS):
            self._report(REPORT_TIMEOUT_SECONDS)

    def _report(self, timeout: float) -> None:
        taken_at = time.time()
        with self._lock:
            now = time.monotonic()
            events = self._throughput.take(now)
            entries = self._held_jobs.take(self._gates.leases(now), now)
        if events:
            body = "\n".join(map(json.dumps, events))
            self._post("/v1/events", body, timeout, lambda: self._throughput.put_back(events, taken_at))
        if entries:
            body = json.dumps({"producer": self._id, "throttles": entries})
            self._post("/v1/throttles/report", body, timeout, lambda: self._held_jobs.put_back(entries))

    def _post(self, path: str, body: str, timeout: float, keep_for_retry: Callable[[], None]) -> None:
        try:
            self._connection.request(path, timeout, body)
            self._failing.discard(path)
        except Exception as error:  # noqa: BLE001 - No failure may end the thread that reports.
            if not isinstance(error, RefusedRequest):
                with self._lock:
                    keep_for_retry()
            self._note_failure(path, error)

    def _note_failure(self, path: str, error: Exception) -> None:
        """Warns only of the first failure, until everything works again."""
        is_first = not self._failing
        self._failing.add(path)
        if is_first and not self._closed.is_set():
            self._warn(f"cannot use {path} of dlqd at {self._connection.host}: {error}")

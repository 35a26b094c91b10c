"""The `Client` class that applications use. It wraps publish calls so that they obey dlqd's throttles."""

import asyncio
import atexit
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from ._connection import Connection
from ._leases import Job, Lease
from ._session import Session

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# How often a waiting call is tried again.
RETRY_SECONDS = 0.02

logger = logging.getLogger("dlqd_client")


@dataclass(frozen=True)
class Wait:
    """How long a held job waits for its turn, and what happens to it then.

    The default slows a loop that publishes to four jobs a second, adds little to a web request, and refuses no job.
    """

    seconds: float = 0.25
    then: Literal["publish", "raise"] = "publish"

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError("seconds must be a number from 0")
        if self.then not in ("publish", "raise"):
            raise ValueError('then must be "publish" or "raise"')


BRIEF_WAIT = Wait()


class ThrottledError(Exception):
    """The job was not published. It is raised only if `Wait.then` is "raise"."""

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease)
        self.lease = lease

    def __str__(self) -> str:
        return f"{self.lease.job_type or 'every job'} in {self.lease.queue} is throttled: {self.lease.reason}"


class Client:
    """Follows one daemon's throttles. While dlqd cannot be reached, its throttles run out and every job passes.

    One client serves all the threads and event loops of a program, and every process that the program forks.
    `url` and `token` default to DLQD_SERVER and DLQD_TOKEN. With `source`, it obeys only that source's throttles.
    Problems that do not stop jobs are logged as warnings of the logger `dlqd_client`.
    """

    def __init__(self, url: str | None = None, token: str | None = None, source: str | None = None) -> None:
        url = url or os.environ.get("DLQD_SERVER") or "127.0.0.1:7857"
        self._connection = Connection(url, token or os.environ.get("DLQD_TOKEN"))
        self._source = source
        # By process id. A forked process inherits its parent's session without the threads, so it starts its own.
        self._sessions: dict[int, Session] = {}
        atexit.register(self.close)

    def admit(self, job: Job, wait: Wait = BRIEF_WAIT) -> None:
        """Returns when the job may be published, and counts it as published."""
        self.guard(lambda: None, job, wait)()

    async def admit_async(self, job: Job, wait: Wait = BRIEF_WAIT) -> None:
        """As `admit`, without blocking the event loop."""
        await self.guard_async(lambda: asyncio.sleep(0), job, wait)()

    def guard(
        self,
        publish: Callable[Arguments, Result],
        job: Job | Callable[Arguments, Job],
        wait: Wait = BRIEF_WAIT,
        park: Callable[Arguments, Result] | None = None,
    ) -> Callable[Arguments, Result]:
        """Returns a guarded copy of a publish function. `job` describes a call, or finds that out from its arguments.

        `park` stores a held job elsewhere. It is called at once in place of `publish`, with the same arguments.
        If it raises an exception, the job is published.
        """

        @functools.wraps(publish)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            call = GuardedCall(self._session(), job if isinstance(job, Job) else job(*args, **kwargs))
            for pause in call.pauses(None if park else wait):
                time.sleep(pause)
            if park and call.held_by:
                try:
                    return call.count_parked(park(*args, **kwargs))
                except Exception:
                    logger.warning("cannot park a job for %s, so it is published", call.job.queue, exc_info=True)
            return call.count_published(publish(*args, **kwargs))

        return guarded

    def guard_async(
        self,
        publish: Callable[Arguments, Awaitable[Result]],
        job: Job | Callable[Arguments, Job],
        wait: Wait = BRIEF_WAIT,
        park: Callable[Arguments, Awaitable[Result]] | None = None,
    ) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
        """As `guard`, for coroutine functions."""

        @functools.wraps(publish)
        async def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            call = GuardedCall(self._session(), job if isinstance(job, Job) else job(*args, **kwargs))
            for pause in call.pauses(None if park else wait):
                await asyncio.sleep(pause)
            if park and call.held_by:
                try:
                    return call.count_parked(await park(*args, **kwargs))
                except Exception:
                    logger.warning("cannot park a job for %s, so it is published", call.job.queue, exc_info=True)
            return call.count_published(await publish(*args, **kwargs))

        return guarded

    def leases(self) -> list[Lease]:
        """The leases in force, as last heard."""
        return self._session().leases()

    def close(self) -> None:
        """Ends every wait in this process, and sends its last report. It is called when Python exits."""
        if session := self._sessions.get(os.getpid()):
            session.close()

    def _session(self) -> Session:
        """This process's session. It takes no lock, because a lock that is held during a fork is never released."""
        pid = os.getpid()
        if session := self._sessions.get(pid):
            return session
        candidate = Session(self._connection, self._source, logger.warning)
        session = self._sessions.setdefault(pid, candidate)
        if session is candidate:
            self._sessions = {pid: session}
            session.start()
        return session


class GuardedCall:
    """The decision on one job. The caller does the sleeping, so that threads and coroutines share this logic."""

    def __init__(self, session: Session, job: Job) -> None:
        self.job = job
        self.held_by: Lease | None = None
        self._session = session

    def pauses(self, wait: Wait | None) -> Iterator[float]:
        """Yields the seconds to sleep until the job may be published. With no `wait`, it only sets `held_by`."""
        while self._session.is_starting():
            yield RETRY_SECONDS
        self.held_by = self._session.offer(self.job)
        if not self.held_by or not wait:
            return
        deadline = time.monotonic() + wait.seconds
        still_held_by: Lease | None = self.held_by
        while still_held_by and (remaining := deadline - time.monotonic()) > 0:
            yield min(RETRY_SECONDS, remaining)
            still_held_by = self._session.retry(self.job)
        if still_held_by and wait.then == "raise":
            self._session.count_held(still_held_by, "refused")
            raise ThrottledError(still_held_by)
        if wait.seconds > 0:
            self._session.count_held(self.held_by, "delayed")

    def count_parked(self, result: Result) -> Result:
        if self.held_by:
            self._session.count_held(self.held_by, "parked")
        return result

    def count_published(self, result: Result) -> Result:
        self._session.count_published(self.job)
        return result

"""Decides which jobs pass under the leases in force. It does no I/O. The caller passes the time, in seconds."""

import random
from collections.abc import Callable

from ._leases import Job, Lease, Scope

# Unless the lease is a pause, one job passes this often, so that a rare job type still gets tried.
FLOOR_SECONDS = 10
# The calls a second that are assumed of a producer that has been throttled since it started.
UNKNOWN_PACE = 10
# Unused turns are kept for this long. That is enough to use them between retries, and too short for a burst.
SAVED_SECONDS = 0.1


class Gate:
    """The token bucket of one lease. Each call earns `admit` of a turn, and a whole turn lets one call through."""

    def __init__(self, lease: Lease, pace: float, credit: float, now: float) -> None:
        self.lease = lease
        self.expires_at = now
        # The calls a second before the throttle, and the calls that were made ahead of that pace.
        self._pace = max(pace, 1) if pace > 0 else UNKNOWN_PACE
        self._surplus = 0.0
        self._credit = credit
        self._last_passed = now
        self._last_tick = now

    def offer(self, now: float) -> bool:
        """Offers a new call, and returns whether it passes."""
        self._missing_calls(now)
        self._credit += self.lease.admit
        self._surplus = min(self._surplus + 1, 2 * self._pace)
        return self._take_turn(now)

    def retry(self, now: float) -> bool:
        """Tries a waiting call again. Its caller makes no calls meanwhile, so it earns credit for those."""
        self._credit += self.lease.admit * self._missing_calls(now)
        self._credit = min(self._credit, 1 + self.lease.admit * self._pace * SAVED_SECONDS)
        return self._take_turn(now)

    def _missing_calls(self, now: float) -> float:
        """Moves to `now`, and returns how many calls fewer than its former pace the producer has made."""
        missing = self._pace * (now - self._last_tick) - self._surplus
        self._surplus = max(-missing, 0)
        self._last_tick = now
        return max(missing, 0)

    def _take_turn(self, now: float) -> bool:
        is_overdue = now - self._last_passed >= FLOOR_SECONDS
        if self.lease.admit == 0 or (self._credit < 1 and not is_overdue):
            return False
        self._credit = max(self._credit - 1, 0)
        self._last_passed = now
        return True


class Gates:
    """The gates of all the leases in force.

    `pace_of` gives the calls a second that a new lease covers. A gate's first credit is random, so that many
    short-lived processes together keep to the share.
    """

    def __init__(self, pace_of: Callable[[Lease], float], first_credit: Callable[[], float] | None = None) -> None:
        self._pace_of = pace_of
        # Forked processes would draw the same numbers from a seeded generator.
        self._first_credit = first_credit or random.SystemRandom().random
        self._gates: dict[Scope, Gate] = {}

    def update(self, leases: list[Lease], now: float) -> None:
        """Replaces the leases with dlqd's latest answer."""
        gates = {}
        for lease in leases:
            gate = self._gates.get(lease.scope) or Gate(lease, self._pace_of(lease), self._first_credit(), now)
            gate.lease = lease
            gate.expires_at = now + lease.ttl_seconds
            gates[lease.scope] = gate
        self._gates = gates

    def leases(self, now: float) -> list[Lease]:
        """The leases that have not run out."""
        return [gate.lease for gate in self._gates.values() if gate.expires_at > now]

    def offer(self, job: Job, now: float) -> Lease | None:
        """Offers a new job. Returns the lease that holds it back, or None if it passes."""
        gate = self._strictest(job, now)
        return gate.lease if gate and not gate.offer(now) else None

    def retry(self, job: Job, now: float) -> Lease | None:
        """As `offer`, for a job that is waiting."""
        gate = self._strictest(job, now)
        return gate.lease if gate and not gate.retry(now) else None

    def _strictest(self, job: Job, now: float) -> Gate | None:
        covering = (gate for gate in self._gates.values() if gate.expires_at > now and gate.lease.covers(job))
        return min(covering, key=lambda gate: gate.lease.admit, default=None)

// Decides which calls pass under the leases in force, and keeps the calls that wait in order.
// It does no I/O. The caller passes the time, in milliseconds.
const { covers, scopeKey } = require("./leases.js");

/** @import { Job, Lease } from "./leases.js" */

/**
 * How long a call may wait, and what happens to it then.
 * @typedef {{ maxWaitMs: number, afterWait: "throw" | "publish" }} WaitLimit
 */
/**
 * A call that waits for its turn.
 * @typedef {object} Waiter
 * @property {Job[]} jobs
 * @property {Gate | undefined} gate The gate that holds it now.
 * @property {Lease} lease The lease that made it wait.
 * @property {number} since
 * @property {WaitLimit} limit
 * @property {(lease: Lease) => void} resolve
 * @property {(error: Error) => void} reject
 */

// Unless the lease is a pause, one job passes this often, so that a rare job type still gets tried.
const FLOOR_INTERVAL_MS = 10_000;
// The calls a second that are assumed of a producer that has been throttled since it started.
const UNKNOWN_PACE = 10;
// Unused turns are kept for this long. That is enough to use them between ticks, and too short for a burst.
const SAVED_SECONDS = 0.1;

class ThrottledError extends Error {
  /** @readonly */
  code = "DLQD_THROTTLED";

  /** @param {Lease} lease @param {number} waitedMs */
  constructor(lease, waitedMs) {
    super(`${lease.job_type ?? "every job"} in ${lease.queue} is throttled: ${lease.reason}`);
    this.name = "ThrottledError";
    this.lease = lease;
    this.waitedMs = waitedMs;
  }
}

/** The token bucket of one lease. Each call earns `admit` of a turn, and a whole turn lets one call through. */
class Gate {
  /** The number of calls that wait at this gate. */
  waiting = 0;
  expiresAt = 0;
  /** The calls that were made ahead of the former pace. */
  #surplus = 0;
  #credit;
  #pace;
  #lastPassed;
  #lastTick;

  /**
   * @param {Lease} lease
   * @param {{ pace: number, credit: number, now: number }} start `pace` is the calls a second before the throttle.
   */
  constructor(lease, { pace, credit, now }) {
    this.lease = lease;
    this.#pace = pace > 0 ? Math.max(pace, 1) : UNKNOWN_PACE;
    this.#credit = credit;
    this.#lastPassed = now;
    this.#lastTick = now;
  }

  /**
   * Offers a new call, and returns whether it passes at once. It never overtakes a call that waits.
   * @param {number} jobCount @param {number} now
   */
  offer(jobCount, now) {
    this.tick(now);
    this.#credit += this.lease.admit;
    this.#surplus = Math.min(this.#surplus + 1, 2 * this.#pace);
    return this.waiting === 0 && this.takeTurn(jobCount, now);
  }

  /**
   * A producer that awaits each call makes no more while it waits. It earns credit for those it would have made.
   * @param {number} now
   */
  tick(now) {
    const missingCalls = (this.#pace * (now - this.#lastTick)) / 1000 - this.#surplus;
    if (this.waiting > 0) this.#credit += this.lease.admit * Math.max(missingCalls, 0);
    this.#surplus = Math.max(-missingCalls, 0);
    this.#lastTick = now;
  }

  limitCredit() {
    this.#credit = Math.min(this.#credit, 1 + this.lease.admit * this.#pace * SAVED_SECONDS);
  }

  /** @param {number} jobCount @param {number} now */
  takeTurn(jobCount, now) {
    const isOverdue = now - this.#lastPassed >= jobCount * FLOOR_INTERVAL_MS;
    if (this.lease.admit === 0 || (this.#credit < 1 && !isOverdue)) return false;
    this.#credit = Math.max(this.#credit - 1, 0);
    this.#lastPassed = now;
    return true;
  }
}

/** The gates of all the leases in force. */
class Gates {
  /** @type {Map<string, Gate[]>} */
  #gatesByQueue = new Map();
  /** In order of arrival. @type {Set<Waiter>} */
  #waiters = new Set();
  #waitingJobs = 0;
  #nextExpiry = Infinity;
  #maxWaiting;
  #paceOf;
  #firstCredit;

  /**
   * @param {number} maxWaiting
   * @param {(lease: Lease) => number} paceOf Gives the calls a second that a new lease covers.
   * @param {() => number} firstCredit It is random, so that many short-lived processes together keep to the share.
   */
  constructor(maxWaiting, paceOf, firstCredit = Math.random) {
    this.#maxWaiting = maxWaiting;
    this.#paceOf = paceOf;
    this.#firstCredit = firstCredit;
  }

  get hasWaiters() {
    return this.#waiters.size > 0;
  }

  /**
   * The leases that have not run out.
   * @param {number} now
   */
  leases(now) {
    return this.#all().flatMap((gate) => (gate.expiresAt > now ? [gate.lease] : []));
  }

  /**
   * Replaces the leases with dlqd's latest answer.
   * @param {Lease[]} leases
   * @param {number} now
   */
  update(leases, now) {
    const known = new Map(this.#all().map((gate) => [scopeKey(gate.lease), gate]));
    const gates = leases.map((lease) => {
      const gate =
        known.get(scopeKey(lease)) ?? new Gate(lease, { pace: this.#paceOf(lease), credit: this.#firstCredit(), now });
      gate.lease = lease;
      gate.expiresAt = now + lease.ttl_seconds * 1000;
      return gate;
    });
    this.#replaceGates(gates, now);
    this.tick(now);
  }

  /**
   * Offers a call that does not wait. Returns the lease that holds it back, or nothing if it passes.
   * @param {Job[]} jobs @param {number} now
   */
  offer(jobs, now) {
    return this.#closedGate(jobs, now)?.lease;
  }

  /**
   * Offers a call that may wait. Returns nothing if it goes on at once.
   * Otherwise the promise gives the lease that made it wait, or rejects with a `ThrottledError`.
   * @param {Job[]} jobs @param {WaitLimit} limit @param {number} now
   * @returns {Promise<Lease> | undefined}
   */
  enter(jobs, limit, now) {
    const gate = this.#closedGate(jobs, now);
    if (!gate) return;
    if (limit.maxWaitMs === 0 || this.#waitingJobs >= this.#maxWaiting) {
      return limit.afterWait === "publish" ? undefined : Promise.reject(new ThrottledError(gate.lease, 0));
    }
    gate.waiting += 1;
    this.#waitingJobs += jobs.length;
    return new Promise((resolve, reject) => {
      this.#waiters.add({ jobs, gate, lease: gate.lease, since: now, limit, resolve, reject });
    });
  }

  /**
   * Ends each wait whose turn has come or whose time is up. Call it often while calls wait.
   * @param {number} now
   */
  tick(now) {
    if (now >= this.#nextExpiry) this.#replaceGates(this.#all(), now);
    for (const gate of this.#all()) gate.tick(now);
    for (const waiter of this.#waiters) {
      const { jobs, gate, since, limit } = waiter;
      const hasTurn = !gate || gate.takeTurn(jobs.length, now);
      if (!hasTurn && now - since < limit.maxWaitMs) continue;
      this.#waiters.delete(waiter);
      this.#waitingJobs -= jobs.length;
      if (gate) gate.waiting -= 1;
      if (!hasTurn && limit.afterWait === "throw") {
        waiter.reject(new ThrottledError(gate.lease, Math.round(now - since)));
      } else {
        waiter.resolve(waiter.lease);
      }
    }
    for (const gate of this.#all()) gate.limitCredit();
  }

  #all() {
    return [...this.#gatesByQueue.values()].flat();
  }

  /**
   * Offers a call to its strictest gate, and returns that gate if it is closed.
   * @param {Job[]} jobs
   * @param {number} now
   */
  #closedGate(jobs, now) {
    if (now >= this.#nextExpiry) this.tick(now);
    const gate = this.#strictest(jobs);
    return gate && !gate.offer(jobs.length, now) ? gate : undefined;
  }

  /**
   * Keeps the gates that have not expired, and moves each waiter to its gate.
   * @param {Gate[]} gates
   * @param {number} now
   */
  #replaceGates(gates, now) {
    this.#gatesByQueue = new Map();
    this.#nextExpiry = Infinity;
    for (const gate of gates.filter((gate) => gate.expiresAt > now)) {
      const ofQueue = this.#gatesByQueue.get(gate.lease.queue) ?? [];
      ofQueue.push(gate);
      this.#gatesByQueue.set(gate.lease.queue, ofQueue);
      this.#nextExpiry = Math.min(this.#nextExpiry, gate.expiresAt);
      gate.waiting = 0;
    }
    for (const waiter of this.#waiters) {
      waiter.gate = this.#strictest(waiter.jobs);
      if (waiter.gate) waiter.gate.waiting += 1;
    }
  }

  /** @param {Job[]} jobs */
  #strictest(jobs) {
    let strictest;
    for (const job of jobs) {
      for (const gate of this.#gatesByQueue.get(job.queue) ?? []) {
        if (gate.lease.admit < (strictest?.lease.admit ?? 1) && covers(gate.lease, job)) strictest = gate;
      }
    }
    return strictest;
  }
}

module.exports = { Gates, ThrottledError };

// Decides which calls pass. It does no I/O, and is given the time in milliseconds.

/** @typedef {import("../index.d.ts").Lease} Lease */
/** @typedef {{ queue: string, jobType: string | undefined, version: string | undefined }} Job */
/** @typedef {{ maxWaitMs: number, afterWait: "throw" | "publish" }} Patience */
/**
 * @typedef {object} Waiter
 * @property {Job[]} jobs
 * @property {Gate | undefined} gate
 * @property {number} since
 * @property {Patience} patience
 * @property {(error?: Error) => void} settle
 */

// Short of a pause, one job passes this often, so that a slow job type is not starved.
const FLOOR_INTERVAL_MS = 10_000;
// Calls a second that a producer is taken to make when it has been throttled from its start.
const UNKNOWN_PACE = 10;
// Turns are kept for this long, which is enough to use them between ticks and too short for a burst.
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

/** @param {Lease} lease @param {Job} job */
function covers(lease, job) {
  return (
    lease.queue === job.queue &&
    (lease.job_type === null || lease.job_type === (job.jobType ?? "unknown")) &&
    (lease.version === null || lease.version === job.version)
  );
}

/** One lease. Each call earns `admit` of a turn, and a whole turn lets one call through. */
class Gate {
  // From a random start, many short-lived processes together keep to the share.
  credit = Math.random();
  // Calls that were made ahead of the former pace.
  surplus = 0;
  waiting = 0;
  expires = 0;

  /** @param {Lease} lease @param {number} pace Calls a second before the throttle. @param {number} now */
  constructor(lease, pace, now) {
    this.lease = lease;
    this.pace = pace > 0 ? Math.max(pace, 1) : UNKNOWN_PACE;
    this.passed = now;
    this.ticked = now;
  }

  offer() {
    this.credit += this.lease.admit;
    this.surplus = Math.min(this.surplus + 1, 2 * this.pace);
  }

  /**
   * A producer that awaits each call makes no more while it waits, so it is credited for those it would have made.
   * @param {number} now
   */
  tick(now) {
    const missing = (this.pace * (now - this.ticked)) / 1000 - this.surplus;
    if (this.waiting > 0) this.credit += this.lease.admit * Math.max(missing, 0);
    this.surplus = Math.max(-missing, 0);
    this.ticked = now;
  }

  limitCredit() {
    this.credit = Math.min(this.credit, 1 + this.lease.admit * this.pace * SAVED_SECONDS);
  }

  /** @param {number} jobs @param {number} now */
  take(jobs, now) {
    if (this.lease.admit === 0 || (this.credit < 1 && now - this.passed < jobs * FLOOR_INTERVAL_MS)) return false;
    this.credit = Math.max(this.credit - 1, 0);
    this.passed = now;
    return true;
  }
}

class Gates {
  /** By queue. @type {Map<string, Gate[]>} */
  #gates = new Map();
  /** In order of arrival. @type {Set<Waiter>} */
  #waiters = new Set();
  #waitingJobs = 0;
  #nextExpiry = Infinity;
  #maxWaiting;
  #paceOf;

  /** @param {number} maxWaiting @param {(lease: Lease) => number} paceOf */
  constructor(maxWaiting, paceOf) {
    this.#maxWaiting = maxWaiting;
    this.#paceOf = paceOf;
  }

  get hasWaiters() {
    return this.#waiters.size > 0;
  }

  /** @param {number} now */
  leases(now) {
    return this.#all().flatMap((gate) => (gate.expires > now ? [gate.lease] : []));
  }

  /** @param {Lease[]} leases All that are in force. @param {number} now */
  update(leases, now) {
    /** @param {Lease} lease */
    const scope = (lease) => JSON.stringify([lease.source, lease.queue, lease.job_type, lease.version]);
    const known = new Map(this.#all().map((gate) => [scope(gate.lease), gate]));
    const renew = (/** @type {Lease} */ lease) => {
      const gate = known.get(scope(lease)) ?? new Gate(lease, this.#paceOf(lease), now);
      return Object.assign(gate, { lease, expires: now + lease.ttl_seconds * 1000 });
    };
    this.#keep(leases.map(renew), now);
    this.tick(now);
  }

  /**
   * Returns nothing when the call may go on at once.
   * @param {Job[]} jobs @param {Patience} patience @param {number} now
   * @returns {Promise<void> | undefined}
   */
  enter(jobs, patience, now) {
    if (now >= this.#nextExpiry) this.tick(now);
    const gate = this.#strictest(jobs);
    if (!gate) return;
    gate.tick(now);
    gate.offer();
    if (gate.waiting === 0 && gate.take(jobs.length, now)) return;
    if (patience.maxWaitMs === 0 || this.#waitingJobs >= this.#maxWaiting) {
      return patience.afterWait === "publish" ? undefined : Promise.reject(new ThrottledError(gate.lease, 0));
    }
    gate.waiting += 1;
    this.#waitingJobs += jobs.length;
    return new Promise((resolve, reject) => {
      this.#waiters.add({ jobs, gate, since: now, patience, settle: (error) => (error ? reject(error) : resolve()) });
    });
  }

  /** Lets through those whose turn has come. Call it often while any wait. @param {number} now */
  tick(now) {
    if (now >= this.#nextExpiry) this.#keep(this.#all(), now);
    for (const gate of this.#all()) gate.tick(now);
    for (const waiter of this.#waiters) {
      const { jobs, gate, since, patience } = waiter;
      const passes = !gate || gate.take(jobs.length, now);
      if (!passes && now - since < patience.maxWaitMs) continue;
      this.#waiters.delete(waiter);
      this.#waitingJobs -= jobs.length;
      if (gate) gate.waiting -= 1;
      const refused = !passes && patience.afterWait === "throw";
      waiter.settle(refused ? new ThrottledError(gate.lease, Math.round(now - since)) : undefined);
    }
    for (const gate of this.#all()) gate.limitCredit();
  }

  #all() {
    return [...this.#gates.values()].flat();
  }

  /** @param {Gate[]} gates @param {number} now */
  #keep(gates, now) {
    this.#gates = new Map();
    this.#nextExpiry = Infinity;
    for (const gate of gates.filter((gate) => gate.expires > now)) {
      const ofQueue = this.#gates.get(gate.lease.queue) ?? [];
      ofQueue.push(gate);
      this.#gates.set(gate.lease.queue, ofQueue);
      this.#nextExpiry = Math.min(this.#nextExpiry, gate.expires);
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
      for (const gate of this.#gates.get(job.queue) ?? []) {
        if (gate.lease.admit < (strictest?.lease.admit ?? 1) && covers(gate.lease, job)) strictest = gate;
      }
    }
    return strictest;
  }
}

module.exports = { Gates, ThrottledError, covers };

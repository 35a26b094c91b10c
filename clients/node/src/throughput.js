// Counts the jobs that were published. dlqd needs the counts to work out what share of jobs fail.
// The gates need them too, for the pace that a producer had before it was throttled.
const { covers } = require("./leases.js");

/** @import { Job, Lease } from "./leases.js" */
/** @typedef {{ type: "throughput", queue: string, job_type: string | undefined, count: number, at?: number }} Event */

// Job types beyond this limit are counted without a name. Queues beyond twice this limit are not counted.
const MAX_KINDS = 1000;
// The events that are kept while dlqd cannot be reached. The oldest are dropped first.
const MAX_UNSENT = 5000;
// The weight of the latest second in the moving average of a pace.
const PACE_WEIGHT = 0.2;
// A kind of job is forgotten when its pace, in calls a second, falls below this.
const FORGOTTEN_PACE = 0.001;

class Throughput {
  /** By queue, job type and version. @type {Map<string, { job: Job, count: number, calls: number, pace: number }>} */
  #kinds = new Map();
  /** @type {Event[]} */
  #unsent = [];
  #lastTaken;

  /** @param {number} now */
  constructor(now) {
    this.#lastTaken = now;
  }

  /**
   * Counts the jobs of one call.
   * @param {Job[]} jobs
   */
  add(jobs) {
    for (const job of jobs) this.#count(job, 1, 1 / jobs.length);
  }

  /**
   * Counts deferred jobs when they are released.
   * @param {Job} job
   * @param {number} count
   */
  addReleased(job, count) {
    this.#count(job, count, 0);
  }

  /**
   * The calls a second that a lease covers.
   * @param {Lease} lease
   */
  pace(lease) {
    return [...this.#kinds.values()].reduce((sum, kind) => sum + (covers(lease, kind.job) ? kind.pace : 0), 0);
  }

  /**
   * Returns the events that have not been sent yet, and starts a new count.
   * @param {number} now
   */
  take(now) {
    const seconds = Math.max((now - this.#lastTaken) / 1000, 0.001);
    const events = this.#unsent.splice(0);
    this.#lastTaken = now;
    for (const [key, kind] of this.#kinds) {
      const { job, count } = kind;
      if (count > 0) events.push({ type: "throughput", queue: job.queue, job_type: job.jobType, count });
      const weight = kind.pace > 0 ? PACE_WEIGHT : 1;
      kind.pace += weight * (kind.calls / seconds - kind.pace);
      kind.count = 0;
      kind.calls = 0;
      if (kind.pace < FORGOTTEN_PACE) this.#kinds.delete(key);
    }
    return events;
  }

  /**
   * Keeps events that could not be sent. They carry their time, or dlqd would take them for a burst of healthy jobs.
   * @param {Event[]} events @param {number} at Epoch milliseconds.
   */
  putBack(events, at) {
    this.#unsent = events.slice(-MAX_UNSENT).map((event) => ({ at, ...event }));
  }

  /** @param {Job} job @param {number} count @param {number} calls */
  #count(job, count, calls) {
    const unnamed = { queue: job.queue, jobType: undefined, version: undefined };
    const kind = this.#kind(job, MAX_KINDS) ?? this.#kind(unnamed, 2 * MAX_KINDS);
    if (!kind) return;
    kind.count += count;
    kind.calls += calls;
  }

  /** @param {Job} job @param {number} limit */
  #kind(job, limit) {
    const key = `${job.queue}\n${job.jobType}\n${job.version}`;
    if (!this.#kinds.has(key) && this.#kinds.size < limit) this.#kinds.set(key, { job, count: 0, calls: 0, pace: 0 });
    return this.#kinds.get(key);
  }
}

module.exports = { Throughput };

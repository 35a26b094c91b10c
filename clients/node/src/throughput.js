// Counts what was published, for dlqd's failure share and for the pace at which waiting calls go on.
const { covers } = require("./gates.js");

/** @typedef {import("./gates.js").Job} Job */
/** @typedef {{ type: "throughput", queue: string, job_type: string | undefined, count: number, at?: number }} Report */

// Job types beyond this are counted without a name, and queues beyond twice this are not counted.
const MAX_KINDS = 1000;
const MAX_UNSENT = 5000;
// The weight of the latest second in a pace.
const PACE_WEIGHT = 0.2;
const FORGOTTEN_PACE = 0.001;

class Throughput {
  /** @type {Map<string, { job: Job, count: number, calls: number, pace: number }>} */
  #kinds = new Map();
  /** @type {Report[]} */
  #unsent = [];
  #taken;

  /** @param {number} now */
  constructor(now) {
    this.#taken = now;
  }

  /** @param {Job[]} jobs Of one call. */
  add(jobs) {
    for (const job of jobs) {
      const unnamed = { queue: job.queue, jobType: undefined, version: undefined };
      const kind = this.#kind(job, MAX_KINDS) ?? this.#kind(unnamed, 2 * MAX_KINDS);
      if (!kind) continue;
      kind.count += 1;
      kind.calls += 1 / jobs.length;
    }
  }

  /** Calls a second. @param {import("./gates.js").Lease} lease */
  pace(lease) {
    return [...this.#kinds.values()].reduce((sum, kind) => sum + (covers(lease, kind.job) ? kind.pace : 0), 0);
  }

  /** What is yet to be reported. @param {number} now */
  take(now) {
    const seconds = Math.max((now - this.#taken) / 1000, 0.001);
    const reports = this.#unsent.splice(0);
    this.#taken = now;
    for (const [key, kind] of this.#kinds) {
      const { job, count, calls, pace } = kind;
      if (count > 0) reports.push({ type: "throughput", queue: job.queue, job_type: job.jobType, count });
      Object.assign(kind, { count: 0, calls: 0, pace: pace + (pace > 0 ? PACE_WEIGHT : 1) * (calls / seconds - pace) });
      if (kind.pace < FORGOTTEN_PACE) this.#kinds.delete(key);
    }
    return reports;
  }

  /**
   * Reports that come late carry their time, or they would pass for a burst of healthy jobs.
   * @param {Report[]} reports @param {number} at Epoch milliseconds.
   */
  putBack(reports, at) {
    this.#unsent = reports.slice(-MAX_UNSENT).map((report) => ({ at, ...report }));
  }

  /** @param {Job} job @param {number} limit */
  #kind(job, limit) {
    const key = `${job.queue}\n${job.jobType}\n${job.version}`;
    if (!this.#kinds.has(key) && this.#kinds.size < limit) this.#kinds.set(key, { job, count: 0, calls: 0, pace: 0 });
    return this.#kinds.get(key);
  }
}

module.exports = { Throughput };

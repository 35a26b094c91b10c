// Counts the jobs that throttles held back, and builds the body of `POST /v1/throttles/report` from the counts.
const { scopeKey } = require("./leases.js");

/** @import { Job, Lease } from "./leases.js" */
/** @typedef {"deferred" | "delayed" | "parked" | "refused"} Outcome */
/** @typedef {Pick<Lease, "source" | "queue" | "job_type" | "version"> & Record<Outcome, number>} ThrottleEntry */
/** @typedef {{ queue: string, job_type: string | null, version: string | null, jobs: number }} DeferredEntry */
/** @typedef {{ throttles: ThrottleEntry[], deferred: DeferredEntry[] }} Report */

/** @type {Outcome[]} */
const OUTCOMES = ["deferred", "delayed", "parked", "refused"];
// With nothing to count, a throttle is still reported this often, so that dlqd knows that this process listens.
const HEARTBEAT_MS = 5000;
// The entries of each list in one report. This keeps a report under dlqd's limit of 64 KiB.
const MAX_ENTRIES = 150;
// The limit on the queues and on the throttles that are remembered.
const MAX_NAMES = 5000;

class HeldJobs {
  /** The queues that this process publishes to. @type {Set<string>} */
  #queues = new Set();
  /** The entries that have not been sent yet, by scope. @type {Map<string, ThrottleEntry>} */
  #unsent = new Map();
  /** When each throttle in force was last put in a report, by scope. @type {Map<string, number>} */
  #heartbeats = new Map();
  /** The latest counts of deferred jobs, by the start of their queue's keys. @type {Map<string, DeferredEntry[]>} */
  #deferred = new Map();

  /** @param {string} queue */
  useQueue(queue) {
    if (this.#queues.size < MAX_NAMES) this.#queues.add(queue);
  }

  /** @param {Lease} lease @param {Outcome} outcome @param {number} jobs */
  count(lease, outcome, jobs) {
    const entry = this.#entry(lease);
    if (entry) entry[outcome] += jobs;
  }

  /**
   * Notes how many jobs of each kind are deferred in a queue now.
   * @param {string} queueKey A later count for the same key replaces an earlier one.
   * @param {{ job: Job, count: number }[]} counts
   */
  setDeferred(queueKey, counts) {
    const entries = counts.map(({ job, count }) => ({
      queue: job.queue,
      job_type: job.jobType ?? null,
      version: job.version ?? null,
      jobs: count,
    }));
    if (entries.length > 0) this.#deferred.set(queueKey, entries);
  }

  /**
   * Returns the next report, or nothing if there is nothing to say.
   * @param {Lease[]} leases Those in force. @param {number} now
   * @returns {Report | undefined}
   */
  take(leases, now) {
    const heartbeats = new Map();
    for (const lease of leases.filter((lease) => this.#queues.has(lease.queue))) {
      const last = this.#heartbeats.get(scopeKey(lease)) ?? -Infinity;
      const isDue = now - last >= HEARTBEAT_MS;
      if (isDue) this.#entry(lease);
      heartbeats.set(scopeKey(lease), isDue ? now : last);
    }
    this.#heartbeats = heartbeats;

    const throttles = [];
    for (const [key, entry] of [...this.#unsent].slice(0, MAX_ENTRIES)) {
      throttles.push(entry);
      this.#unsent.delete(key);
    }
    const deferred = [...this.#deferred.values()].flat().slice(0, MAX_ENTRIES);
    this.#deferred.clear();
    return throttles.length + deferred.length > 0 ? { throttles, deferred } : undefined;
  }

  /**
   * Keeps the counts of a report that could not be sent.
   * @param {Report} report
   */
  putBack(report) {
    for (const failed of report.throttles) {
      const entry = this.#entry(failed);
      if (entry) for (const outcome of OUTCOMES) entry[outcome] += failed[outcome];
    }
  }

  /** @param {Pick<Lease, "source" | "queue" | "job_type" | "version">} scope */
  #entry(scope) {
    const key = scopeKey(scope);
    if (!this.#unsent.has(key) && this.#unsent.size < MAX_NAMES) {
      const { source, queue, job_type, version } = scope;
      this.#unsent.set(key, { source, queue, job_type, version, deferred: 0, delayed: 0, parked: 0, refused: 0 });
    }
    return this.#unsent.get(key);
  }
}

module.exports = { HeldJobs };

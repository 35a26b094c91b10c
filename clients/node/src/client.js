// The `Client` class that applications use. It wraps publish calls so that they obey dlqd's throttles.
// A held call waits, throws or is parked here. Deferring a job in BullMQ is the work of the `bullmq` folder.
const { guardBullMq } = require("./bullmq/guard.js");
const { ThrottledError } = require("./gates.js");
const { normalizeJob } = require("./leases.js");
const { Session } = require("./session.js");

/** @import * as Api from "../index.d.ts" */
/** @import { WaitLimit } from "./gates.js" */
/** @import { Job } from "./leases.js" */

// The default wait. It slows a loop that publishes to four jobs a second, and adds little to a web request.
const DEFAULT_WAIT_MS = 250;
// How often waiting calls are checked.
const TICK_MS = 50;

class Client {
  #options;
  #session;
  /** @type {NodeJS.Timeout | undefined} */
  #ticker;

  /** @param {Api.ClientOptions} options */
  constructor(options = {}) {
    this.#options = options;
    // This checks the options before anything is started.
    this.#waitLimit({});
    this.#session = new Session(options);
  }

  /** @type {Api.Client["guard"]} */
  guard(target, options = {}) {
    this.#waitLimit(options);
    const asksToWait = options.maxWaitMs !== undefined || options.afterWait !== undefined;
    const mode = options.mode ?? (asksToWait ? "wait" : this.#options.mode) ?? "defer";
    return guardBullMq(target, {
      ...options,
      defers: mode === "defer",
      session: this.#session,
      guardPublish: (publish, describe) => this.guardPublish(publish, describe, { ...options, mode }),
    });
  }

  /**
   * @template {unknown[]} A
   * @template R
   * @template [P=never]
   * @param {(...args: A) => R} publish
   * @param {Api.Job | ((...args: A) => Api.Job | Api.Job[])} describe
   * @param {Api.PublishOptions<A, P>} options
   * @returns {(...args: A) => Promise<Awaited<R> | Awaited<P>>}
   */
  guardPublish(publish, describe, options = {}) {
    const { park } = options;
    if (park !== undefined && typeof park !== "function") throw new TypeError("park must be a function");
    const client = this;
    const session = this.#session;
    const limit = this.#waitLimit(options);
    if (typeof describe !== "function") session.heldJobs.useQueue(describe.queue);

    /** @this {unknown} @param {A} args @returns {Promise<Awaited<R> | Awaited<P>>} */
    async function guarded(...args) {
      const jobs = [typeof describe === "function" ? describe(...args) : describe].flat().map(normalizeJob);
      for (const job of jobs) session.heldJobs.useQueue(job.queue);
      if (session.firstAnswer) await session.firstAnswer;
      try {
        if (park) {
          const parked = await client.#parkIfHeld(jobs, () => park.apply(this, args));
          if (parked) return parked.result;
        } else {
          await client.#waitForTurn(jobs, limit);
        }
        const result = await publish.apply(this, args);
        session.throughput.add(jobs);
        return result;
      } finally {
        session.reportBeforeExit();
      }
    }
    return guarded;
  }

  /** @type {Api.Client["admit"]} */
  async admit(job, options) {
    await this.guardPublish(() => {}, job, options)();
  }

  leases() {
    return this.#session.gates.leases(performance.now());
  }

  close() {
    return this.#session.close();
  }

  /**
   * Checks a call's options, and fills them in from the client's.
   * @param {Api.WaitOptions} options
   * @returns {WaitLimit}
   */
  #waitLimit(options) {
    const mode = options.mode ?? this.#options.mode ?? "wait";
    const maxWaitMs = options.maxWaitMs ?? this.#options.maxWaitMs ?? DEFAULT_WAIT_MS;
    const afterWait = options.afterWait ?? this.#options.afterWait ?? "publish";
    if (!["defer", "wait", "throw"].includes(mode)) throw new TypeError('mode must be "defer", "wait" or "throw"');
    if (!(maxWaitMs >= 0)) throw new TypeError("maxWaitMs must be a number from 0");
    if (afterWait !== "throw" && afterWait !== "publish") throw new TypeError('afterWait must be "throw" or "publish"');
    return mode === "throw" ? { maxWaitMs: 0, afterWait: "throw" } : { maxWaitMs, afterWait };
  }

  /**
   * Returns nothing if the call is to be published. That includes a held call whose parking function failed.
   * @template P
   * @param {Job[]} jobs @param {() => P} park
   */
  async #parkIfHeld(jobs, park) {
    const lease = this.#session.gates.offer(jobs, performance.now());
    if (!lease) return;
    try {
      const result = await park();
      this.#session.heldJobs.count(lease, "parked", jobs.length);
      return { result };
    } catch (error) {
      this.#session.warn(`cannot park a job for ${lease.queue}, so it is published`, error);
    }
  }

  /** @param {Job[]} jobs @param {WaitLimit} limit */
  async #waitForTurn(jobs, limit) {
    const { gates, heldJobs } = this.#session;
    const turn = gates.enter(jobs, limit, performance.now());
    if (!turn) return;
    // This timer keeps the process alive, because an exit would lose the waiting job.
    if (gates.hasWaiters) this.#ticker ??= setInterval(() => this.#tick(), TICK_MS);
    try {
      heldJobs.count(await turn, "delayed", jobs.length);
    } catch (error) {
      if (error instanceof ThrottledError) heldJobs.count(error.lease, "refused", jobs.length);
      throw error;
    }
  }

  #tick() {
    const { gates } = this.#session;
    gates.tick(performance.now());
    if (gates.hasWaiters) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }
}

module.exports = { Client };

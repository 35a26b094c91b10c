const { setTimeout: sleep } = require("node:timers/promises");
const { Connection, Refusal } = require("./connection.js");
const { Gates } = require("./gates.js");
const { Throughput } = require("./throughput.js");

/** @import * as Api from "../index.d.ts" */
/** @import { Job, Patience } from "./gates.js" */

const POLL_SECONDS = 25;
const POLL_TIMEOUT_MS = 35_000;
const POLL_GAP_MS = 50;
const RETRY_MS = 1000;
// A script that publishes as soon as it starts would otherwise never be throttled.
const FIRST_ANSWER_MS = 250;
const REPORT_INTERVAL_MS = 1000;
const REPORT_TIMEOUT_MS = 5000;
const LAST_REPORT_TIMEOUT_MS = 1000;
const TICK_MS = 50;

/** Each guarded queue's own methods, so that guarding it twice does not count its jobs twice. */
const unguarded = new WeakMap();
/** For each client with jobs that it has not reported. @type {Set<() => void>} */
const lastReports = new Set();
process.on("beforeExit", () => {
  for (const report of lastReports) report();
});

class Client {
  #options;
  #connection;
  #throughput = new Throughput(performance.now());
  #gates;
  /** @type {Promise<unknown> | undefined} */
  #starting;
  /** @type {NodeJS.Timeout | undefined} */
  #ticker;
  /** What has been failing since `onError` was last told. @type {Set<string>} */
  #failing = new Set();
  #closed = false;

  /** @param {Api.ClientOptions} options */
  constructor(options = {}) {
    const { url = process.env.DLQD_SERVER, token = process.env.DLQD_TOKEN, maxWaiting = 10_000 } = options;
    if (!(maxWaiting >= 0)) throw new TypeError("maxWaiting must be a number from 0");
    this.#options = options;
    this.#patience({});
    this.#connection = new Connection(url || "127.0.0.1:7857", token);
    this.#gates = new Gates(maxWaiting, (lease) => this.#throughput.pace(lease));
    this.#starting = new Promise((started) => {
      const timer = setTimeout(started, FIRST_ANSWER_MS);
      this.#follow(() => started(clearTimeout(timer)));
    }).then(() => {
      this.#starting = undefined;
    });
    this.#keepReporting();
  }

  /** @type {Api.Client["guard"]} */
  guard(queue, options = {}) {
    const { version } = options;
    /** @param {string} name @param {any} data */
    const job = (name, data) => ({
      queue: queue.name,
      jobType: name,
      version: typeof version === "function" ? version(data, name) : version,
    });
    /** @param {{ name: string, data: unknown }[]} jobs */
    const bulk = (jobs) => jobs.map(({ name, data }) => job(name, data));
    const own = unguarded.get(queue) ?? { add: queue.add.bind(queue), addBulk: queue.addBulk.bind(queue) };
    unguarded.set(queue, own);
    return Object.assign(queue, {
      add: this.guardPublish(own.add, job, options),
      addBulk: this.guardPublish(own.addBulk, bulk, options),
    });
  }

  /**
   * @template {unknown[]} A
   * @template R
   * @param {(...args: A) => R} publish
   * @param {Api.Job | ((...args: A) => Api.Job | Api.Job[])} job
   * @param {Api.WaitOptions} options
   * @returns {(...args: A) => Promise<Awaited<R>>}
   */
  guardPublish(publish, job, options = {}) {
    const [client, patience] = [this, this.#patience(options)];
    /** @this {unknown} @param {A} args @returns {Promise<Awaited<R>>} */
    async function guarded(...args) {
      const jobs = [typeof job === "function" ? job(...args) : job].flat().map(normalize);
      await client.#turn(jobs, patience);
      const result = await publish.apply(this, args);
      client.#throughput.add(jobs);
      if (!client.#closed) lastReports.add(client.#lastReport);
      return result;
    }
    return guarded;
  }

  /** @type {Api.Client["admit"]} */
  async admit(job, options) {
    await this.guardPublish(() => {}, job, options)();
  }

  leases() {
    return this.#gates.leases(performance.now());
  }

  async close() {
    this.#closed = true;
    this.#gates.update([], performance.now());
    await this.#lastReport();
    this.#connection.close();
  }

  /** @param {Api.WaitOptions} options @returns {Patience} */
  #patience(options) {
    const mode = options.mode ?? this.#options.mode ?? "wait";
    const maxWaitMs = options.maxWaitMs ?? this.#options.maxWaitMs ?? 30_000;
    const afterWait = options.afterWait ?? this.#options.afterWait ?? "throw";
    if (mode !== "wait" && mode !== "throw") throw new TypeError('mode must be "wait" or "throw"');
    if (!(maxWaitMs >= 0)) throw new TypeError("maxWaitMs must be a number from 0");
    if (afterWait !== "throw" && afterWait !== "publish") throw new TypeError('afterWait must be "throw" or "publish"');
    return mode === "wait" ? { maxWaitMs, afterWait } : { maxWaitMs: 0, afterWait: "throw" };
  }

  /** @param {Job[]} jobs @param {Patience} patience */
  async #turn(jobs, patience) {
    if (this.#starting) await this.#starting;
    const turn = this.#gates.enter(jobs, patience, performance.now());
    // This timer does keep the process alive: exiting now would lose the waiting job.
    if (this.#gates.hasWaiters) this.#ticker ??= setInterval(() => this.#tick(), TICK_MS);
    await turn;
  }

  #tick() {
    this.#gates.tick(performance.now());
    if (this.#gates.hasWaiters) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }

  /** @param {() => void} answered */
  async #follow(answered) {
    let revision = "";
    while (!this.#closed) {
      const path = `v1/throttles?wait=${POLL_SECONDS}&after=${encodeURIComponent(revision)}`;
      try {
        const { text, headers } = await this.#connection.request(path, { timeoutMs: POLL_TIMEOUT_MS });
        const { source } = this.#options;
        const leases = readLeases(text).filter((lease) => source === undefined || lease.source === source);
        if (!this.#closed) this.#gates.update(leases, performance.now());
        revision = String(headers["dlqd-revision"] ?? "");
        this.#failing.delete("read throttles from");
      } catch (error) {
        revision = "";
        this.#complain("read throttles from", error);
      }
      answered();
      await sleep(revision ? POLL_GAP_MS : RETRY_MS * (0.5 + Math.random()), undefined, { ref: false });
    }
  }

  async #keepReporting() {
    await sleep(REPORT_INTERVAL_MS, undefined, { ref: false });
    while (!this.#closed) {
      await Promise.all([this.#report(false), sleep(REPORT_INTERVAL_MS, undefined, { ref: false })]);
    }
  }

  #lastReport = () => this.#report(true);

  /** @param {boolean} isLast */
  async #report(isLast) {
    const [reports, at] = [this.#throughput.take(performance.now()), Date.now()];
    lastReports.delete(this.#lastReport);
    if (reports.length === 0) return;
    const body = reports.map((report) => JSON.stringify(report)).join("\n");
    try {
      const timeoutMs = isLast ? LAST_REPORT_TIMEOUT_MS : REPORT_TIMEOUT_MS;
      await this.#connection.request("v1/events", { body, timeoutMs, awaited: isLast });
      this.#failing.delete("report throughput to");
    } catch (error) {
      if (!(error instanceof Refusal)) this.#throughput.putBack(reports, at);
      this.#complain("report throughput to", error);
    }
  }

  /** @param {string} action @param {unknown} cause */
  #complain(action, cause) {
    const isNews = this.#failing.size === 0 && !this.#closed;
    this.#failing.add(action);
    if (!isNews) return;
    const { message, code } = /** @type {NodeJS.ErrnoException} */ (cause);
    const error = new Error(`cannot ${action} dlqd at ${this.#connection.host}: ${message || code}`, { cause });
    const { onError = (error) => process.emitWarning(error.message, "DlqdWarning") } = this.#options;
    queueMicrotask(() => onError(error));
  }
}

/** @param {Api.Job} job @returns {Job} */
function normalize({ queue, jobType, version }) {
  if (typeof queue !== "string" || !queue) throw new TypeError("a job needs the name of its queue");
  return { queue, jobType: jobType ? String(jobType) : undefined, version: version?.toString() };
}

/** @param {string} text */
function readLeases(text) {
  /** @type {Api.Lease[]} */
  const leases = JSON.parse(text).throttles;
  const isLease = (/** @type {Api.Lease} */ lease) =>
    typeof lease?.admit === "number" && lease.admit >= 0 && Number.isFinite(lease.ttl_seconds);
  if (!Array.isArray(leases) || !leases.every(isLease)) throw new Error("its answer is no list of throttles");
  return leases;
}

module.exports = { Client };

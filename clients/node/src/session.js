// A client's exchange with dlqd, which runs in the background: it follows the leases and sends the reports.
// Guarded calls read and write only what is in memory here, so no job waits for a request.
const { randomUUID } = require("node:crypto");
const { setTimeout: sleep } = require("node:timers/promises");
const { Connection, RefusedRequest } = require("./connection.js");
const { Gates } = require("./gates.js");
const { HeldJobs } = require("./held-jobs.js");
const { parseLeases } = require("./leases.js");
const { Throughput } = require("./throughput.js");

/** @import { ClientOptions } from "../index.d.ts" */
/** @import { Lease } from "./leases.js" */

// The length of a long poll. It is under the idle timeout of most proxies.
const POLL_SECONDS = 25;
const POLL_TIMEOUT_MS = 35_000;
// The pause between polls, so that a server that answers at once cannot cause a busy loop.
const POLL_GAP_MS = 50;
const RETRY_MS = 1000;
// The first jobs wait this long for dlqd's first answer. Otherwise a short script would never be throttled.
const FIRST_ANSWER_MS = 250;
const REPORT_INTERVAL_MS = 1000;
const REPORT_TIMEOUT_MS = 5000;
// The last report holds up the process's exit for at most this long.
const LAST_REPORT_TIMEOUT_MS = 1000;

/** The sessions that have counted jobs since their last report. @type {Set<Session>} */
const unreported = new Set();
process.on("beforeExit", () => {
  for (const session of unreported) session.report({ isLast: true });
});

class Session {
  throughput = new Throughput(performance.now());
  heldJobs = new HeldJobs();
  /** The leases in dlqd's latest answer, even if they have run out since. @type {Lease[]} */
  lastAnswer = [];
  /** Whether the latest poll was answered. */
  isConnected = false;
  isClosed = false;
  /** Functions to call after each answer. @type {Set<() => void>} */
  answerListeners = new Set();
  /**
   * Resolves at the first answer, or after a short time without one. Then it is unset.
   * @type {Promise<void> | undefined}
   */
  firstAnswer;

  #id = randomUUID();
  #options;
  #connection;
  /** The activities that are failing. @type {Set<string>} */
  #failing = new Set();

  /** @param {ClientOptions} options */
  constructor(options) {
    const { url = process.env.DLQD_SERVER, token = process.env.DLQD_TOKEN, maxWaiting = 10_000 } = options;
    if (!(maxWaiting >= 0)) throw new TypeError("maxWaiting must be a number from 0");
    this.#options = options;
    this.#connection = new Connection(url || "127.0.0.1:7857", token);
    this.gates = new Gates(maxWaiting, (lease) => this.throughput.pace(lease));
    this.firstAnswer = new Promise((resolve) => {
      const stopWaiting = () => {
        clearTimeout(timer);
        this.firstAnswer = undefined;
        resolve();
      };
      const timer = setTimeout(stopWaiting, FIRST_ANSWER_MS);
      this.#followLeases(stopWaiting);
    });
    this.#keepReporting();
  }

  /** Makes sure that what was just counted is reported before the process exits. */
  reportBeforeExit() {
    if (!this.isClosed) unreported.add(this);
  }

  async close() {
    this.isClosed = true;
    this.gates.update([], performance.now());
    // The calls that were waiting count their jobs first.
    await new Promise(setImmediate);
    await this.report({ isLast: true });
    this.#connection.close();
  }

  /**
   * Sends the counts of published jobs and of held jobs.
   * @param {{ isLast: boolean }} options
   */
  async report({ isLast }) {
    unreported.delete(this);
    const now = performance.now();
    const takenAt = Date.now();
    const events = this.throughput.take(now);
    const report = this.heldJobs.take(this.gates.leases(now), now);
    const posts = [];
    if (events.length > 0) {
      const body = events.map((event) => JSON.stringify(event)).join("\n");
      posts.push(this.#post("v1/events", body, isLast, () => this.throughput.putBack(events, takenAt)));
    }
    if (report) {
      const body = JSON.stringify({ producer: this.#id, ...report });
      posts.push(this.#post("v1/throttles/report", body, isLast, () => this.heldJobs.putBack(report)));
    }
    await Promise.all(posts);
  }

  /**
   * Tells the application of a problem that does not stop its jobs.
   * @param {string} message
   * @param {unknown} [cause]
   */
  warn(message, cause) {
    const { onError = (error) => process.emitWarning(error.message, "DlqdWarning") } = this.#options;
    const detail = cause instanceof Error && (cause.message || /** @type {NodeJS.ErrnoException} */ (cause).code);
    queueMicrotask(() => onError(new Error(detail ? `${message}: ${detail}` : message, { cause })));
  }

  /** @param {() => void} afterPoll */
  async #followLeases(afterPoll) {
    let revision = "";
    while (!this.isClosed) {
      const path = `v1/throttles?producer=${this.#id}&wait=${POLL_SECONDS}&after=${encodeURIComponent(revision)}`;
      try {
        const { text, headers } = await this.#connection.request(path, { timeoutMs: POLL_TIMEOUT_MS });
        this.#accept(parseLeases(text));
        revision = String(headers["dlqd-revision"] ?? "");
        this.#failing.delete("read throttles from");
      } catch (error) {
        this.isConnected = false;
        revision = "";
        this.#noteFailure("read throttles from", error);
      }
      afterPoll();
      await sleep(revision ? POLL_GAP_MS : RETRY_MS * (0.5 + Math.random()), undefined, { ref: false });
    }
  }

  /** @param {Lease[]} leases */
  #accept(leases) {
    if (this.isClosed) return;
    const { source } = this.#options;
    this.lastAnswer = leases.filter((lease) => source === undefined || lease.source === source);
    this.isConnected = true;
    this.gates.update(this.lastAnswer, performance.now());
    for (const listener of this.answerListeners) listener();
  }

  async #keepReporting() {
    await sleep(REPORT_INTERVAL_MS, undefined, { ref: false });
    while (!this.isClosed) {
      await Promise.all([this.report({ isLast: false }), sleep(REPORT_INTERVAL_MS, undefined, { ref: false })]);
    }
  }

  /** @param {string} path @param {string} body @param {boolean} isLast @param {() => void} keepForRetry */
  async #post(path, body, isLast, keepForRetry) {
    const activity = `send ${path} to`;
    try {
      const timeoutMs = isLast ? LAST_REPORT_TIMEOUT_MS : REPORT_TIMEOUT_MS;
      await this.#connection.request(path, { body, timeoutMs, keepsProcessAlive: isLast });
      this.#failing.delete(activity);
    } catch (error) {
      if (!(error instanceof RefusedRequest)) keepForRetry();
      this.#noteFailure(activity, error);
    }
  }

  /**
   * Warns only of the first failure, until everything works again.
   * @param {string} activity
   * @param {unknown} cause
   */
  #noteFailure(activity, cause) {
    const isFirst = this.#failing.size === 0;
    this.#failing.add(activity);
    if (isFirst && !this.isClosed) this.warn(`cannot ${activity} dlqd at ${this.#connection.host}`, cause);
  }
}

module.exports = { Session };

// Looks after the deferred jobs of one BullMQ queue. While their throttle lasts, it extends their deadlines. When the
// throttle lifts, it releases them. All state is in Redis (see scripts.js), so any number of producers can do this at
// once, and a new producer carries on where an old one stopped.
const { createHash } = require("node:crypto");
const { covers } = require("../leases.js");
const { INDEX_JOBS, OVERFLOW_GROUP, RUN_ROUND } = require("./scripts.js");

/** @import { Job, Lease } from "../leases.js" */
/** @import { Session } from "../session.js" */

/**
 * The answer of the script that runs a round.
 * @typedef {object} Round
 * @property {Record<string, { total: number, due: number, released: number }>} groups `due` leaves out the jobs whose
 *   own delay has not passed.
 * @property {number} memoryShare The share of Redis's `maxmemory` that is in use, or 0 if there is no limit.
 * @property {boolean} hasMoreToExtend
 * @property {string} [firstReleasedId]
 */
/** @typedef {{ deferMs: number, maxDeferred: number }} DeferralLimits */

// The time between rounds: while deadlines are being extended, while jobs are released, while any job is deferred, and
// otherwise. The last one finds jobs that another producer left behind, at little cost to an idle Redis.
const EXTENDING_MS = 10;
const RELEASING_MS = 100;
const HOLDING_MS = 1000;
const IDLE_MS = 30_000;
// No more jobs are deferred once Redis uses this share of its memory limit, because a full Redis refuses every job.
const MAX_MEMORY_SHARE = 0.8;

const INDEX_SCRIPT = namedScript(INDEX_JOBS);
const ROUND_SCRIPT = namedScript(RUN_ROUND);

class DeferredJobs {
  /** Whether a limit has been reached, so that held jobs must be added as they are. */
  isFull = false;

  #owner;
  #queue;
  #session;
  #limits;
  /** The groups that the last round found. @type {string[]} */
  #groups = [];
  /** @type {NodeJS.Timeout | undefined} */
  #timer;
  #isIdle = false;
  #isFailing = false;

  /**
   * @param {any} owner The `Queue` or `FlowProducer` whose connection is used, until it is closed.
   * @param {any} queue The `Queue`, or the object that stands for one in a flow's jobs.
   * @param {Session} session
   * @param {DeferralLimits} limits
   */
  constructor(owner, queue, session, limits) {
    this.#owner = owner;
    this.#queue = queue;
    this.#session = session;
    this.#limits = limits;
    session.answerListeners.add(this.#wakeIfThrottled);
    this.#schedule(0);
  }

  /**
   * Indexes jobs that were just added as deferred. It resolves once the command is sent, and does not wait for Redis.
   * @param {{ id: string, heldAs: Job }[]} added `heldAs` is the job that the throttle covers.
   */
  async index(added) {
    const redis = await redisClientOf(this.#queue);
    const pairs = added.flatMap(({ id, heldAs }) => [id, groupOf(heldAs)]);
    this.#run(redis, INDEX_SCRIPT, pairs).catch((error) => this.#noteFailure(error));
    this.#wake();
  }

  #wakeIfThrottled = () => {
    if (this.#session.lastAnswer.some((lease) => lease.queue === this.#queue.name)) this.#wake();
  };

  #wake() {
    if (this.#isIdle) this.#schedule(0);
  }

  /** @param {number} delayMs */
  #schedule(delayMs) {
    clearTimeout(this.#timer);
    this.#isIdle = delayMs === IDLE_MS;
    this.#timer = setTimeout(() => this.#step(), Math.min(delayMs, this.#limits.deferMs / 4)).unref();
  }

  async #step() {
    this.#isIdle = false;
    if (this.#owner.closing || this.#session.isClosed) {
      this.#session.answerListeners.delete(this.#wakeIfThrottled);
      return;
    }
    try {
      this.#schedule(await this.#runRound());
      this.#isFailing = false;
    } catch (error) {
      this.#noteFailure(error);
      this.#schedule(HOLDING_MS);
    }
  }

  /** Returns the milliseconds until the next round. */
  async #runRound() {
    const redis = await redisClientOf(this.#queue);
    const leases = this.#session.gates.leases(performance.now());
    const actions = Object.fromEntries(this.#groups.map((group) => [group, this.#actionFor(group, leases)]));
    /** @type {Round} */
    const round = JSON.parse(await this.#run(redis, ROUND_SCRIPT, [this.#limits.deferMs, JSON.stringify(actions)]));
    if (round.firstReleasedId !== undefined) await this.#wakeWorkers(round.firstReleasedId);
    this.#record(round);

    if (round.hasMoreToExtend) return EXTENDING_MS;
    const needsQuickRound = (/** @type {string} */ group) =>
      !(group in actions) || (actions[group] === "release" && round.groups[group].due > 0);
    if (this.#groups.some(needsQuickRound)) return RELEASING_MS;
    const isThrottled = leases.some((lease) => lease.queue === this.#queue.name);
    return this.#groups.length > 0 || isThrottled ? HOLDING_MS : IDLE_MS;
  }

  /**
   * Jobs are released only when dlqd says that they have no throttle. While dlqd cannot be reached, there is no action,
   * and they run at their deadlines. So a restart of dlqd does not send them all into the fault.
   * @param {string} group @param {Lease[]} leases Those that have not run out.
   */
  #actionFor(group, leases) {
    const job = this.#jobOf(group);
    const applies = (/** @type {Lease} */ lease) =>
      group === OVERFLOW_GROUP ? lease.queue === job.queue : covers(lease, job);
    const holding = leases.filter(applies);
    if (holding.length > 0) return holding.some((lease) => lease.admit === 0) ? "hold" : "probe";
    const isLifted = this.#session.isConnected && !this.#session.lastAnswer.some(applies);
    return isLifted ? "release" : undefined;
  }

  /**
   * Passes a round's counts on to dlqd, and checks them against the limits.
   * @param {Round} round
   */
  #record(round) {
    const counts = [];
    let total = 0;
    // A group that another producer emptied is reported once more, with no jobs.
    for (const group of new Set([...this.#groups, ...Object.keys(round.groups)])) {
      const found = round.groups[group] ?? { total: 0, due: 0, released: 0 };
      const job = this.#jobOf(group);
      counts.push({ job, count: found.due });
      total += found.total;
      if (found.released > 0) this.#session.throughput.addReleased(job, found.released);
    }
    this.#session.heldJobs.setDeferred(this.#queue.toKey(""), counts);
    this.#groups = Object.keys(round.groups);

    const wasFull = this.isFull;
    const isMemoryLow = round.memoryShare >= MAX_MEMORY_SHARE;
    this.isFull = isMemoryLow || total >= this.#limits.maxDeferred;
    if (this.isFull && !wasFull) {
      const reason = isMemoryLow ? "Redis is nearly full" : `${total} are deferred already`;
      this.#session.warn(`cannot defer more jobs in ${this.#queue.name}, so they run at once: ${reason}`);
    }
  }

  /**
   * Promoting one job through BullMQ wakes an idle worker, in whichever way this version does that.
   * @param {string} id
   */
  async #wakeWorkers(id) {
    const job = new this.#owner.Job(this.#queue, "", {}, {}, id);
    // It fails when a worker was awake and has taken the job already.
    await job.promote().catch(() => {});
  }

  /** @param {string} group @returns {Job} */
  #jobOf(group) {
    const [queue, jobType, version] = group === OVERFLOW_GROUP ? [this.#queue.name] : JSON.parse(group);
    return { queue, jobType: jobType ?? undefined, version: version ?? undefined };
  }

  /** @param {any} redis @param {{ name: string, lua: string }} script @param {(string | number)[]} args */
  async #run(redis, { name, lua }, args) {
    if (!redis[name]) redis.defineCommand(name, { numberOfKeys: 1, lua });
    const all = [this.#queue.toKey("delayed"), this.#queue.toKey(""), Date.now(), ...args];
    // Later versions of BullMQ wrap the Redis client, and earlier ones use ioredis as it is.
    return redis.runCommand ? redis.runCommand(name, all) : redis[name](all);
  }

  /** @param {unknown} error */
  #noteFailure(error) {
    if (!this.#isFailing && !this.#owner.closing) {
      this.#session.warn(
        `cannot manage the deferred jobs of ${this.#queue.name}, so they run at their deadlines`,
        error,
      );
    }
    this.#isFailing = true;
  }
}

/**
 * A promise of the Redis client behind a `Queue` or `FlowProducer`. There is none with another backend.
 * @param {any} queue
 */
function redisClientOf(queue) {
  return (queue.backend ?? queue).client;
}

/** @param {Job} job */
function groupOf(job) {
  return JSON.stringify([job.queue, job.jobType, job.version]);
}

/**
 * The name comes from the text, so that two versions of this package can share a connection.
 * @param {string} lua
 */
function namedScript(lua) {
  return { name: `dlqd${createHash("sha256").update(lua).digest("hex").slice(0, 12)}`, lua };
}

module.exports = { DeferredJobs, redisClientOf };

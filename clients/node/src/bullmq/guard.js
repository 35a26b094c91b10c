// Guards `add` and `addBulk` of a BullMQ `Queue` or `FlowProducer`.
// A job that a throttle holds back is added with a delay, in the same call, and `DeferredJobs` takes it from there.
const { normalizeJob } = require("../leases.js");
const { DeferredJobs, redisClientOf } = require("./deferred-jobs.js");
const { OWN_DELAY_OPTION } = require("./scripts.js");

/** @import * as Api from "../../index.d.ts" */
/** @import { Job, Lease } from "../leases.js" */
/** @import { Session } from "../session.js" */

/**
 * A job as the application gives it to BullMQ. Only the jobs of a flow have `queueName`, `prefix` and `children`.
 * @typedef {{ name: string, data?: any, opts?: any, queueName?: string, prefix?: string, children?: Node[] }} Node
 */
/**
 * What BullMQ answers for one node.
 * @typedef {{ job: any, children?: AddedNode[] }} AddedNode
 */
/**
 * A node with the decision on it.
 * @typedef {object} Plan
 * @property {Node} node The node to give to BullMQ.
 * @property {Job} job
 * @property {Hold | undefined} hold
 * @property {Plan[]} children
 */
/**
 * The lease that holds a node back, and the job that it covers: the node's own, or that of a parent in its flow.
 * @typedef {{ lease: Lease, job: Job }} Hold
 */
/**
 * @typedef {object} GuardContext
 * @property {boolean} defers
 * @property {Session} session
 * @property {(publish: (...args: any[]) => any, describe: (...args: any[]) => Api.Job[]) => Function} guardPublish
 */

// A deferred job runs at most this long after the last producer stopped looking after it. A longer time makes jobs
// later when producers exit. A shorter one gives Redis more deadlines to extend, and a restart less time.
const DEFAULT_DEFER_MS = 300_000;
const SHORTEST_DEFER_MS = 1000;
const DEFAULT_MAX_DEFERRED = 1_000_000;
// The queues that one `FlowProducer` looks after. Jobs for further queues are not deferred.
const MAX_QUEUES = 1000;
// The jobs that one script indexes, so that a large bulk does not block Redis.
const INDEX_BATCH = 500;

/** Each target's original methods and its queues, so that guarding it twice does nothing twice. */
const guardedTargets = new WeakMap();

/**
 * Replaces the target's `add` and `addBulk`, and returns the target.
 * @param {any} target
 * @param {Api.QueueOptions<any> & GuardContext} options
 */
function guardBullMq(target, options) {
  const guard = new BullMqGuard(target, options);
  const { add, addBulk } = guard.original;
  const isFlow = typeof target.getFlow === "function";
  if (!isFlow) options.session.heldJobs.useQueue(target.name);

  if (!options.defers || !redisClientOf(target)) {
    const describeAdd = isFlow
      ? (/** @type {Node} */ flow) => guard.describeAll([flow])
      : (/** @type {string} */ name, /** @type {any} */ data) => guard.describeAll([{ name, data }]);
    target.add = options.guardPublish(add, describeAdd);
    target.addBulk = options.guardPublish(addBulk, (nodes) => guard.describeAll(nodes));
  } else if (isFlow) {
    target.add = async (/** @type {Node} */ flow, /** @type {any} */ flowOptions) => {
      const defaultsOf = (/** @type {string} */ queue) => flowOptions?.queuesOptions?.[queue]?.defaultJobOptions;
      const [added] = await guard.add([flow], defaultsOf, async ([planned]) => [await add(planned, flowOptions)]);
      return added;
    };
    target.addBulk = (/** @type {Node[]} */ flows) => guard.add(flows, () => undefined, addBulk);
  } else {
    const defaultsOf = () => target.defaultJobOptions;
    guard.deferredJobsOf(target);
    target.add = async (/** @type {string} */ name, /** @type {any} */ data, /** @type {any} */ opts) => {
      const send = async (/** @type {Node[]} */ [planned]) => [{ job: await add(name, data, planned.opts) }];
      const [added] = await guard.add([{ name, data, opts }], defaultsOf, send);
      return added.job;
    };
    target.addBulk = async (/** @type {Node[]} */ nodes) => {
      const send = async (/** @type {Node[]} */ planned) =>
        (await addBulk(planned)).map((/** @type {any} */ job) => ({ job }));
      return (await guard.add(nodes, defaultsOf, send)).map((added) => added.job);
    };
  }
  return target;
}

class BullMqGuard {
  #target;
  #session;
  #version;
  #limits;
  /** By the queue's prefix and name. @type {Map<string, DeferredJobs>} */
  #queues;

  /** @param {any} target @param {Api.QueueOptions<any> & GuardContext} options */
  constructor(target, { session, version, deferMs = DEFAULT_DEFER_MS, maxDeferred = DEFAULT_MAX_DEFERRED }) {
    if (!Number.isInteger(deferMs) || deferMs < SHORTEST_DEFER_MS) {
      throw new TypeError(`deferMs must be a whole number from ${SHORTEST_DEFER_MS}`);
    }
    if (!(maxDeferred >= 1)) throw new TypeError("maxDeferred must be a number from 1");
    if (!guardedTargets.has(target)) {
      const original = { add: target.add.bind(target), addBulk: target.addBulk.bind(target) };
      guardedTargets.set(target, { original, queuesBySession: new WeakMap() });
    }
    const { original, queuesBySession } = guardedTargets.get(target);
    if (!queuesBySession.has(session)) queuesBySession.set(session, new Map());
    this.original = original;
    this.#queues = queuesBySession.get(session);
    this.#target = target;
    this.#session = session;
    this.#version = version;
    this.#limits = { deferMs, maxDeferred };
  }

  /**
   * The jobs of some nodes and of all their children.
   * @param {Node[]} nodes
   * @returns {Job[]}
   */
  describeAll(nodes) {
    return nodes.flatMap((node) => [this.#describe(node), ...this.describeAll(node.children ?? [])]);
  }

  /**
   * Adds nodes to BullMQ in one call, with a delay on those that are held back.
   * @param {Node[]} nodes
   * @param {(queue: string) => any} defaultsOf Gives a queue's default job options.
   * @param {(nodes: Node[]) => Promise<AddedNode[]>} send Makes the call.
   */
  async add(nodes, defaultsOf, send) {
    if (this.#session.firstAnswer) await this.#session.firstAnswer;
    const plans = nodes.map((node) => this.#plan(node, undefined, defaultsOf));
    const added = await send(plans.map((plan) => plan.node));

    /** @type {Map<DeferredJobs, { id: string, heldAs: Job }[]>} */
    const toIndex = new Map();
    const published = [];
    for (const { plan, job } of pairWithResults(plans, added)) {
      if (!plan.hold) published.push(plan.job);
      if (plan.children.length > 0) continue;
      const deferredJobs = this.deferredJobsOf(job.queue);
      if (!plan.hold || !deferredJobs) continue;
      restoreOwnDelay(job.opts);
      this.#session.heldJobs.count(plan.hold.lease, "deferred", 1);
      if (!toIndex.has(deferredJobs)) toIndex.set(deferredJobs, []);
      toIndex.get(deferredJobs)?.push({ id: job.id, heldAs: plan.hold.job });
    }
    this.#session.throughput.add(published);
    this.#session.reportBeforeExit();
    for (const [deferredJobs, jobs] of toIndex) {
      while (jobs.length > 0) await deferredJobs.index(jobs.splice(0, INDEX_BATCH));
    }
    return added;
  }

  /**
   * Starts to look after a queue's deferred jobs, unless that has begun already.
   * @param {any} queue
   */
  deferredJobsOf(queue) {
    const key = this.#queueKey(queue.opts?.prefix, queue.name);
    if (!this.#queues.has(key) && this.#queues.size < MAX_QUEUES) {
      this.#queues.set(key, new DeferredJobs(this.#target, queue, this.#session, this.#limits));
    }
    return this.#queues.get(key);
  }

  /**
   * A parent cannot run before its children, so a parent is held back by deferring the leaves below it.
   * @param {Node} node @param {Hold | undefined} parentHold @param {(queue: string) => any} defaultsOf
   * @returns {Plan}
   */
  #plan(node, parentHold, defaultsOf) {
    const job = this.#describe(node);
    this.#session.heldJobs.useQueue(job.queue);
    const lease = this.#session.gates.offer([job], performance.now());
    const hold = lease ? { lease, job } : parentHold;
    if (node.children?.length) {
      const children = node.children.map((child) => this.#plan(child, hold, defaultsOf));
      return { node: { ...node, children: children.map((child) => child.node) }, job, hold, children };
    }
    if (!hold || !this.#canDefer(node, job)) return { node, job, hold: undefined, children: [] };

    const { delay: ownDelay, timestamp } = { ...defaultsOf(job.queue), ...node.opts };
    // BullMQ counts the delay from the job's timestamp, which the application may have set.
    const age = timestamp ? Date.now() - timestamp : 0;
    const delay = Math.max(ownDelay ?? 0, age + this.#limits.deferMs, 1);
    const opts = { ...node.opts, delay, [OWN_DELAY_OPTION]: ownDelay ?? false };
    return { node: { ...node, opts }, job, hold, children: [] };
  }

  /**
   * BullMQ refuses a delay on a repeatable job.
   * @param {Node} node
   * @param {Job} job
   */
  #canDefer(node, job) {
    const deferredJobs = this.#queues.get(this.#queueKey(node.prefix, job.queue));
    const hasRoom = deferredJobs ? !deferredJobs.isFull : this.#queues.size < MAX_QUEUES;
    return hasRoom && !node.opts?.repeat;
  }

  /** @param {Node} node */
  #describe({ queueName, name, data }) {
    const version = typeof this.#version === "function" ? this.#version(data, name) : this.#version;
    return normalizeJob({ queue: queueName ?? this.#target.name, jobType: name, version });
  }

  /** @param {string | undefined} prefix @param {string} name */
  #queueKey(prefix, name) {
    return `${prefix || this.#target.opts?.prefix || "bull"}:${name}`;
  }
}

/**
 * Gives every plan, children included, with the job that BullMQ made of it. A `FlowProducer` that is closing makes
 * none.
 * @param {Plan[]} plans @param {AddedNode[] | undefined} added
 * @returns {Generator<{ plan: Plan, job: any }>}
 */
function* pairWithResults(plans, added) {
  for (const [position, plan] of plans.entries()) {
    const result = added?.[position];
    if (!result?.job) continue;
    yield { plan, job: result.job };
    yield* pairWithResults(plan.children, result.children);
  }
}

/**
 * Does to the options that the caller gets back what the index script does to the stored ones.
 * @param {any} opts
 */
function restoreOwnDelay(opts) {
  if (opts[OWN_DELAY_OPTION] === false) {
    delete opts.delay;
  } else {
    opts.delay = opts[OWN_DELAY_OPTION];
  }
  delete opts[OWN_DELAY_OPTION];
}

module.exports = { guardBullMq };

// The public interface of dlqd-client.

/** What a throttle is matched against. */
export interface Job {
  /** The queue or topic that the job is published to. */
  queue: string;
  jobType?: string | undefined;
  /** Of the producer or the event schema, as the dead letters carry it. */
  version?: string | number | undefined;
}

/** One entry of `GET /v1/throttles`. */
export interface Lease {
  source: string;
  queue: string;
  /** Null means all. */
  job_type: string | null;
  /** Null means all. */
  version: string | null;
  /** The share of jobs to let through. */
  admit: number;
  ttl_seconds: number;
  reason: string;
}

/** What happens to a job that a throttle holds back. By default no job is refused. */
export interface WaitOptions {
  /**
   * - `"defer"` adds the job to BullMQ at once, and it runs when the throttle lifts. This is the default for `guard`.
   * - `"wait"` makes the call wait for its turn. This is the default where a job cannot be deferred.
   * - `"throw"` rejects the call with a `ThrottledError` at once.
   */
  mode?: "defer" | "wait" | "throw" | undefined;
  /** The longest wait. The default is 250. */
  maxWaitMs?: number | undefined;
  /** What happens after the longest wait: the job is published, which is the default, or the call is rejected. */
  afterWait?: "publish" | "throw" | undefined;
}

export interface PublishOptions<A extends unknown[], P> extends WaitOptions {
  /**
   * Stores a held job elsewhere, such as in another topic. It is called at once in place of the publish function, with
   * the same arguments. If it fails, the job is published.
   */
  park?: ((...args: A) => P) | undefined;
}

export interface ClientOptions extends WaitOptions {
  /** The default is `DLQD_SERVER`, or else `http://127.0.0.1:7857`. */
  url?: string | undefined;
  /** A token with the producer scope. The default is `DLQD_TOKEN`. */
  token?: string | undefined;
  /** Obey only this source's throttles, where several brokers have queues of the same name. */
  source?: string | undefined;
  /** How many jobs may wait at once. Further ones are treated as if their wait had run out. The default is 10,000. */
  maxWaiting?: number | undefined;
  /** Called for problems that do not stop jobs, such as dlqd not answering. The default is a process warning. */
  onError?: ((error: Error) => void) | undefined;
}

/** The part of a BullMQ `Queue` or `FlowProducer` that is guarded. */
export interface BullQueue {
  add(...args: never[]): Promise<unknown>;
  addBulk(jobs: never[]): Promise<unknown>;
}

/** The type of a queue's job data. A flow's jobs can have any. */
// biome-ignore lint/suspicious/noExplicitAny: BullMQ gives the data of a flow's jobs this type.
type JobData<Q extends BullQueue> = Q extends { name: string } ? Parameters<Q["add"]>[1] : any;

export interface QueueOptions<Q extends BullQueue = BullQueue> extends WaitOptions {
  /** The jobs' version, or a function that finds it in a job's data. */
  version?: Job["version"] | ((data: JobData<Q>, name: string) => Job["version"]);
  /** How long a job stays deferred once every producer has exited or its lease has run out. The default is 300,000. */
  deferMs?: number | undefined;
  /** The most jobs that are deferred in one queue. Further jobs run at once. The default is 1,000,000. */
  maxDeferred?: number | undefined;
}

/** The job was not published, and is still the caller's to retry or store. */
export class ThrottledError extends Error {
  constructor(lease: Lease, waitedMs: number);
  readonly code: "DLQD_THROTTLED";
  /** The throttle that held it back. */
  readonly lease: Lease;
  readonly waitedMs: number;
}

/** Follows one daemon's throttles, and reports throughput to it. While it cannot, every job passes. */
export class Client {
  constructor(options?: ClientOptions);

  /** Replaces `add` and `addBulk` of this `Queue` or `FlowProducer` with guarded ones, and returns it. */
  guard<Q extends BullQueue>(queue: Q, options?: QueueOptions<Q>): Q;

  /** Returns a guarded copy of any publish function. `job` describes a call, or finds that out from its arguments. */
  guardPublish<A extends unknown[], R, P = never>(
    publish: (...args: A) => R,
    job: Job | ((...args: A) => Job | Job[]),
    options?: PublishOptions<A, P>,
  ): (...args: A) => Promise<Awaited<R> | Awaited<P>>;

  /** Resolves when the job may be published, and counts it as published. */
  admit(job: Job, options?: WaitOptions): Promise<void>;

  /** The leases in force, as last heard. */
  leases(): Lease[];

  /** Ends every wait, sends the last report and disconnects. Deferred jobs stay deferred. Calling it is optional. */
  close(): Promise<void>;
}

/** `Client.guard` on a shared client, which `DLQD_SERVER` and `DLQD_TOKEN` configure. */
export const guard: Client["guard"];
/** `Client.guardPublish` on the shared client. */
export const guardPublish: Client["guardPublish"];
/** `Client.admit` on the shared client. */
export const admit: Client["admit"];

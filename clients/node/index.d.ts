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

/** What happens to a job that a throttle holds back. */
export interface WaitOptions {
  /** Wait for its turn, which is the default, or throw `ThrottledError` at once. */
  mode?: "wait" | "throw" | undefined;
  /** The longest wait. The default is 30,000. */
  maxWaitMs?: number | undefined;
  /** When it can wait no longer: throw `ThrottledError`, which is the default, or publish it all the same. */
  afterWait?: "throw" | "publish" | undefined;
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
  /** Called once each time that dlqd stops answering. The default is a process warning. */
  onError?: ((error: Error) => void) | undefined;
}

/** The part of a BullMQ `Queue` that is guarded. */
export interface BullQueue {
  name: string;
  add(name: never, data: never, ...rest: never[]): Promise<unknown>;
  addBulk(jobs: never[]): Promise<unknown>;
}

export interface QueueOptions<Q extends BullQueue = BullQueue> extends WaitOptions {
  /** The jobs' version, or a function that finds it in a job's data. */
  version?: Job["version"] | ((data: Parameters<Q["add"]>[1], name: string) => Job["version"]);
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

  /** Guards `add` and `addBulk` of this very queue, and returns it. A bulk passes or is held back as a whole. */
  guard<Q extends BullQueue>(queue: Q, options?: QueueOptions<Q>): Q;

  /** Returns a guarded copy of any publish function. `job` describes a call, or finds that out from its arguments. */
  guardPublish<A extends unknown[], R>(
    publish: (...args: A) => R,
    job: Job | ((...args: A) => Job | Job[]),
    options?: WaitOptions,
  ): (...args: A) => Promise<Awaited<R>>;

  /** Resolves when the job may be published, and counts it as published. */
  admit(job: Job, options?: WaitOptions): Promise<void>;

  /** The leases in force, as last heard. */
  leases(): Lease[];

  /** Lets every waiting job go, sends the last report and disconnects. A process can exit without it. */
  close(): Promise<void>;
}

/** `Client.guard` on a shared client, which `DLQD_SERVER` and `DLQD_TOKEN` configure. */
export const guard: Client["guard"];
/** `Client.guardPublish` on the shared client. */
export const guardPublish: Client["guardPublish"];
/** `Client.admit` on the shared client. */
export const admit: Client["admit"];

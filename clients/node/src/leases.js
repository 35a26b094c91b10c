// Reads the leases that dlqd publishes, and matches them against jobs.
// A lease tells producers what share of some jobs to let through, for a limited time.

/** @typedef {import("../index.d.ts").Lease} Lease */
/** @typedef {{ queue: string, jobType: string | undefined, version: string | undefined }} Job */

/**
 * Checks an application's description of a job, and turns its values into text.
 * @param {import("../index.d.ts").Job} job
 * @returns {Job}
 */
function normalizeJob({ queue, jobType, version }) {
  if (typeof queue !== "string" || !queue) throw new TypeError("a job needs the name of its queue");
  return { queue, jobType: jobType ? String(jobType) : undefined, version: version?.toString() };
}

/**
 * Whether a lease applies to a job. dlqd calls the type of a job that has none "unknown".
 * @param {Lease} lease
 * @param {Job} job
 */
function covers(lease, job) {
  return (
    lease.queue === job.queue &&
    (lease.job_type === null || lease.job_type === (job.jobType ?? "unknown")) &&
    (lease.version === null || lease.version === job.version)
  );
}

/**
 * A key that stays the same while a lease is renewed or changes its share.
 * @param {Pick<Lease, "source" | "queue" | "job_type" | "version">} lease
 */
function scopeKey(lease) {
  return JSON.stringify([lease.source, lease.queue, lease.job_type, lease.version]);
}

/**
 * Reads the body of `GET /v1/throttles`. It throws if the text is anything else, such as a proxy's error page.
 * @param {string} text
 * @returns {Lease[]}
 */
function parseLeases(text) {
  const leases = JSON.parse(text)?.throttles;
  if (!Array.isArray(leases) || !leases.every(isLease)) throw new Error("its answer is not a list of throttles");
  return leases.map((lease) => ({ job_type: null, version: null, reason: "", ...lease }));
}

/** @param {any} lease */
function isLease(lease) {
  return (
    typeof lease?.source === "string" &&
    typeof lease.queue === "string" &&
    typeof lease.admit === "number" &&
    lease.admit >= 0 &&
    Number.isFinite(lease.ttl_seconds)
  );
}

module.exports = { covers, normalizeJob, parseLeases, scopeKey };

// Runs the cases of clients/vectors.json, which the Python and JVM clients run too.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const vectors = require("../../vectors.json");
const { Gates } = require("../src/gates.js");
const { HeldJobs } = require("../src/held-jobs.js");
const { normalizeJob, parseLeases } = require("../src/leases.js");

const zero = () => 0;

for (const { name, steps, report } of vectors.decisions) {
  test(name, () => {
    const gates = new Gates(0, zero, zero);
    const heldJobs = new HeldJobs();
    for (const step of steps) {
      if (step.leases) {
        const throttles = step.leases.map((lease) => ({ ...vectors.lease_defaults, ...lease }));
        gates.update(parseLeases(JSON.stringify({ throttles })), step.at_ms);
        continue;
      }
      const job = normalizeJob({ queue: step.job.queue, jobType: step.job.job_type, version: step.job.version });
      heldJobs.useQueue(job.queue);
      const held = Array.from({ length: step.times }, () => gates.offer([job], step.at_ms)).filter(Boolean);
      for (const lease of held) heldJobs.count(lease, "refused", 1);
      assert.equal(step.times - held.length, step.passed, JSON.stringify(step));
    }
    const now = steps.at(-1).at_ms;
    if (report) assert.deepEqual(heldJobs.take(gates.leases(now), now)?.throttles ?? [], report);
  });
}

test("only a list of leases is accepted as an answer", () => {
  for (const { body, leases } of vectors.answers) {
    if (leases === null) {
      assert.throws(() => parseLeases(body), body);
    } else {
      assert.equal(parseLeases(body).length, leases, body);
    }
  }
});

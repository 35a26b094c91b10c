// The gates and the counts of throughput, on a virtual clock.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Gates, ThrottledError } = require("../src/gates.js");
const { Throughput } = require("../src/throughput.js");
const { lease } = require("./daemon.js");

const THROW = { maxWaitMs: 0, afterWait: "throw" };
const WAIT = { maxWaitMs: 30_000, afterWait: "throw" };
const CHARGE = { queue: "jobs", jobType: "charge" };

/** Gates on a virtual clock. */
function rig(leases, { pace = 0, maxWaiting = 10_000 } = {}) {
  const it = { gates: new Gates(maxWaiting, () => pace), now: 0, passed: [], refused: [], offered: 0 };
  it.gates.update(leases, 0);
  it.offer = (patience, jobs = [CHARGE]) => {
    const number = it.offered++;
    return Promise.resolve(it.gates.enter(jobs, patience, it.now)).then(
      () => it.passed.push(number),
      (error) => it.refused.push(error),
    );
  };
  it.run = async (seconds, eachTick = () => {}) => {
    for (const end = it.now + seconds * 1000; it.now < end; ) {
      it.now += 50;
      eachTick();
      it.gates.tick(it.now);
      await new Promise(setImmediate);
    }
  };
  return it;
}

const near = (value, goal, slack) => assert.ok(Math.abs(value - goal) <= slack, `${value} is not near ${goal}`);

test("the share is kept, whether callers throw or wait", async () => {
  for (const patience of [THROW, WAIT]) {
    for (const admit of [0, 0.01, 0.4]) {
      const it = rig([lease({ admit })], { pace: 200 });
      await it.run(40, () => Array.from({ length: 10 }, () => it.offer(patience)));
      near(it.passed.length, 8000 * admit, admit === 0 ? 0 : 1 + 10 * admit);
      assert.deepEqual(
        it.passed,
        [...it.passed].sort((a, b) => a - b),
      );
    }
  }
});

test("a producer that awaits each job goes on at that share of its former pace", async () => {
  for (const [pace, admit, goal] of [
    [200, 0.01, 120],
    [1000, 0.4, 24_000],
    [0, 0.1, 60],
  ]) {
    const it = rig([lease({ admit })], { pace });
    (async () => {
      while (it.now < 60_000) await it.offer(WAIT);
    })();
    await it.run(60);
    near(it.passed.length, goal, 0.1 * goal);
  }
});

test("a slow job type is not starved, and large bulks do not slip through on that account", async () => {
  const it = rig([lease({ admit: 1e-9 })]);
  for (let round = 0; round < 5; round++) {
    await it.run(10);
    await it.offer(THROW, Array(100).fill(CHARGE));
    await it.offer(THROW);
  }
  assert.deepEqual(it.passed, [1, 3, 5, 7, 9]);
});

test("a lease holds only its own queue, job type and version, and the strictest wins", async () => {
  const it = rig([
    lease({ job_type: null, admit: 1 - 1e-9 }),
    lease({ version: "2" }),
    lease({ queue: "raw", job_type: "unknown" }),
  ]);
  const held = [{ ...CHARGE, version: "2" }, { queue: "raw" }];
  const free = [CHARGE, { ...CHARGE, version: "1" }, { ...held[0], jobType: "email" }, { ...held[0], queue: "raw" }];
  for (const job of [...held, ...free]) await it.offer(THROW, [job]);
  assert.deepEqual(it.passed, [2, 3, 4, 5]);
});

test("a wait ends at its limit with a typed error, or by publishing", async () => {
  const it = rig([lease()]);
  it.offer({ maxWaitMs: 1000, afterWait: "throw" });
  it.offer({ maxWaitMs: 2000, afterWait: "publish" });
  await it.run(1.95);
  assert.ok(it.refused[0] instanceof ThrottledError);
  assert.deepEqual([it.refused[0].waitedMs, it.refused[0].lease.reason, it.passed], [1000, "it fails", []]);
  await it.run(0.05);
  assert.deepEqual(it.passed, [1]);
});

test("waiting jobs go in order when the lease is released or runs out, unless another holds them", async () => {
  const it = rig([lease()]);
  for (let count = 0; count < 3; count++) it.offer(WAIT);
  it.gates.update([lease({ job_type: null, ttl_seconds: 3 })], it.now);
  await it.run(2.95);
  assert.deepEqual(it.passed, []);
  await it.run(0.05);
  assert.deepEqual([it.passed, it.gates.hasWaiters, it.gates.leases(it.now)], [[0, 1, 2], false, []]);
});

test("only so many jobs wait", async () => {
  const it = rig([lease()], { maxWaiting: 100 });
  for (let count = 0; count < 150; count++) it.offer(WAIT);
  await it.run(0.05);
  assert.equal(it.refused.length, 50);
  it.gates.update([], it.now);
  await it.run(0.05);
  assert.equal(it.passed.length, 100);
});

test("counts stay exact and bounded with endless job types, and unsent reports are bounded too", () => {
  const throughput = new Throughput(0);
  for (let n = 0; n < 50_000; n++) throughput.add([{ queue: "jobs", jobType: `job-${n}` }]);
  const reports = throughput.take(1000);
  assert.deepEqual([reports.length, reports.reduce((sum, report) => sum + report.count, 0)], [1001, 50_000]);
  throughput.putBack(Array(20).fill(reports).flat(), 7);
  const late = throughput.take(2000);
  assert.deepEqual([late.length, late[0].at], [5000, 7]);
});

// The gates and the counts of throughput, on a virtual clock.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Gates, ThrottledError } = require("../src/gates.js");
const { Throughput } = require("../src/throughput.js");
const { lease } = require("./daemon.js");

const THROW = { maxWaitMs: 0, afterWait: "throw" };
const WAIT = { maxWaitMs: 30_000, afterWait: "throw" };
const CHARGE = { queue: "jobs", jobType: "charge" };

/** Gates on a virtual clock. `offer` makes one call, and `run` lets time pass. Calls are numbered from 0. */
function testBed(leases, { pace = 0, maxWaiting = 10_000 } = {}) {
  const bed = { gates: new Gates(maxWaiting, () => pace), now: 0, passed: [], refused: [], offered: 0 };
  bed.gates.update(leases, 0);
  bed.offer = (patience, jobs = [CHARGE]) => {
    const number = bed.offered++;
    return Promise.resolve(bed.gates.enter(jobs, patience, bed.now)).then(
      () => bed.passed.push(number),
      (error) => bed.refused.push(error),
    );
  };
  bed.run = async (seconds, eachTick = () => {}) => {
    for (const end = bed.now + seconds * 1000; bed.now < end; ) {
      bed.now += 50;
      eachTick();
      bed.gates.tick(bed.now);
      await new Promise(setImmediate);
    }
  };
  return bed;
}

const assertNear = (value, goal, slack) => assert.ok(Math.abs(value - goal) <= slack, `${value} is not near ${goal}`);

test("the share is kept, whether callers throw or wait", async () => {
  for (const patience of [THROW, WAIT]) {
    for (const admit of [0, 0.01, 0.4]) {
      const bed = testBed([lease({ admit })], { pace: 200 });
      await bed.run(40, () => Array.from({ length: 10 }, () => bed.offer(patience)));
      assertNear(bed.passed.length, 8000 * admit, admit === 0 ? 0 : 1 + 10 * admit);
      assert.deepEqual(
        bed.passed,
        [...bed.passed].sort((a, b) => a - b),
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
    const bed = testBed([lease({ admit })], { pace });
    (async () => {
      while (bed.now < 60_000) await bed.offer(WAIT);
    })();
    await bed.run(60);
    assertNear(bed.passed.length, goal, 0.1 * goal);
  }
});

test("a slow job type is not starved, and large bulks do not slip through on that account", async () => {
  const bed = testBed([lease({ admit: 1e-9 })]);
  for (let round = 0; round < 5; round++) {
    await bed.run(10);
    await bed.offer(THROW, Array(100).fill(CHARGE));
    await bed.offer(THROW);
  }
  assert.deepEqual(bed.passed, [1, 3, 5, 7, 9]);
});

test("a lease holds only its own queue, job type and version, and the strictest wins", async () => {
  const bed = testBed([
    lease({ job_type: null, admit: 1 - 1e-9 }),
    lease({ version: "2" }),
    lease({ queue: "raw", job_type: "unknown" }),
  ]);
  const held = [{ ...CHARGE, version: "2" }, { queue: "raw" }];
  const free = [CHARGE, { ...CHARGE, version: "1" }, { ...held[0], jobType: "email" }, { ...held[0], queue: "raw" }];
  for (const job of [...held, ...free]) await bed.offer(THROW, [job]);
  assert.deepEqual(bed.passed, [2, 3, 4, 5]);
});

test("a wait ends at its limit with a typed error, or by publishing", async () => {
  const bed = testBed([lease()]);
  bed.offer({ maxWaitMs: 1000, afterWait: "throw" });
  bed.offer({ maxWaitMs: 2000, afterWait: "publish" });
  await bed.run(1.95);
  assert.ok(bed.refused[0] instanceof ThrottledError);
  assert.deepEqual([bed.refused[0].waitedMs, bed.refused[0].lease.reason, bed.passed], [1000, "it fails", []]);
  await bed.run(0.05);
  assert.deepEqual(bed.passed, [1]);
});

test("waiting jobs go in order when the lease is released or runs out, unless another holds them", async () => {
  const bed = testBed([lease()]);
  for (let count = 0; count < 3; count++) bed.offer(WAIT);
  bed.gates.update([lease({ job_type: null, ttl_seconds: 3 })], bed.now);
  await bed.run(2.95);
  assert.deepEqual(bed.passed, []);
  await bed.run(0.05);
  assert.deepEqual([bed.passed, bed.gates.hasWaiters, bed.gates.leases(bed.now)], [[0, 1, 2], false, []]);
});

test("only so many jobs wait", async () => {
  const bed = testBed([lease()], { maxWaiting: 100 });
  for (let count = 0; count < 150; count++) bed.offer(WAIT);
  await bed.run(0.05);
  assert.equal(bed.refused.length, 50);
  bed.gates.update([], bed.now);
  await bed.run(0.05);
  assert.equal(bed.passed.length, 100);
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

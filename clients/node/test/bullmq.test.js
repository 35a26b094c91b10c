// Deferral on a real Redis server, with real queues and workers of each BullMQ generation that scripts/setup installs.
const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { describe, test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { Client } = require("../index.js");
const { lease, startDaemon, until } = require("./daemon.js");

const TOOLS = process.env.DLQD_TOOLS ?? path.join(__dirname, "../../../target/tools");
const VERSIONS = ["bullmq4", "bullmq5-12", "bullmq5", "bullmq6"];
const HOUR_MS = 3_600_000;

/** Starts Redis and a stand-in for dlqd that pauses `charge` jobs. Everything is closed when the test ends. */
async function startShop(context, version = "bullmq5") {
  const bullmq = require(path.join(TOOLS, "bullmq/node_modules", version));
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "dlqd-redis-"));
  const connection = { path: path.join(folder, "socket") };
  const server = spawn("redis-server", ["--port", "0", "--unixsocket", connection.path, "--save", ""], { cwd: folder });
  await until(() => fs.existsSync(connection.path));
  const toClose = [];
  const closeLater = (closable) => {
    toClose.push(closable);
    return closable;
  };
  context.after(async () => {
    await Promise.all(toClose.map((closable) => closable.close()));
    server.kill();
    await once(server, "exit");
    fs.rmSync(folder, { recursive: true });
  });

  const shop = { daemon: await startDaemon(context, [lease()]), warnings: [], ran: [] };
  shop.plainQueue = (name = "jobs", options = {}) => closeLater(new bullmq.Queue(name, { connection, ...options }));
  shop.plainFlows = () => closeLater(new bullmq.FlowProducer({ connection }));
  shop.connect = async () => {
    const client = closeLater(
      new Client({ url: shop.daemon.url, onError: (error) => shop.warnings.push(error.message) }),
    );
    await until(() => client.leases().length === shop.daemon.throttles.length);
    return client;
  };
  shop.work = (name = "jobs", process = () => {}) => {
    const run = async (job) => {
      shop.ran.push(job);
      await process(job);
    };
    return closeLater(new bullmq.Worker(name, run, { connection }));
  };
  shop.client = await shop.connect();
  shop.numbersRun = () => shop.ran.map((job) => job.data.n);
  return shop;
}

const range = (count) => Array.from({ length: count }, (_, n) => n);
const charges = (count) => range(count).map((n) => ({ name: "charge", data: { n } }));

describe("deferral", { concurrency: 4 }, () => {
  for (const version of VERSIONS) {
    test(`${version}: held jobs run in order when the throttle lifts, with their ids and options`, async (t) => {
      const shop = await startShop(t, version);
      const queue = shop.client.guard(shop.plainQueue("jobs", { defaultJobOptions: { attempts: 3 } }));
      shop.work();
      const opts = { backoff: { type: "fixed", delay: 5 }, removeOnComplete: { count: 1000 } };
      const first = await queue.add("charge", { n: 0 }, { ...opts, jobId: "first" });
      const control = await queue.add("email", { n: -1 }, { ...opts, jobId: "control" });
      await queue.addBulk([...charges(50).slice(1), { name: "email", data: { n: -2 } }]);
      await until(() => shop.ran.length === 2 && shop.daemon.stillDeferred() === 50);
      assert.deepEqual(shop.numbersRun(), [-1, -2]);
      assert.equal(shop.daemon.held("deferred"), 50);

      shop.daemon.publish([]);
      await until(() => shop.ran.length === 52 && shop.daemon.stillDeferred() === 0 && shop.daemon.reported() === 52);
      assert.deepEqual(shop.numbersRun().slice(2), range(50));
      assert.equal(shop.ran[2].id, "first");
      assert.deepEqual(shop.ran[2].opts, { ...shop.ran[0].opts, jobId: "first" });
      assert.deepEqual({ delay: 0, ...first.opts }, { delay: 0, ...control.opts, jobId: "first" });
      assert.deepEqual(shop.warnings, []);
    });

    test(`${version}: a flow waits for a throttled child or parent, and then runs whole`, async (t) => {
      const shop = await startShop(t, version);
      const flows = shop.client.guard(shop.plainFlows());
      const node = (name, queueName, n, children) => ({ name, queueName, data: { n }, children });
      shop.work("jobs");
      shop.work("other");
      await flows.add(node("ship", "other", 3, [node("charge", "jobs", 2), node("email", "jobs", 1)]));
      await flows.addBulk([node("charge", "jobs", 5, [node("fetch", "other", 4)])]);
      await until(() => shop.ran.length === 1 && shop.daemon.stillDeferred() === 2);
      assert.deepEqual(shop.numbersRun(), [1]);

      shop.daemon.publish([]);
      await until(() => shop.ran.length === 5);
      const position = (n) => shop.numbersRun().indexOf(n);
      assert.ok(position(2) < position(3) && position(4) < position(5), `${shop.numbersRun()}`);
      assert.deepEqual(shop.warnings, []);
    });
  }

  test("a job keeps its own delay and priority", async (t) => {
    const shop = await startShop(t);
    const queue = shop.client.guard(shop.plainQueue());
    const later = await queue.add("charge", { n: 0 }, { delay: HOUR_MS });
    const soon = await queue.add("charge", { n: 1 }, { delay: 2000, priority: 7 });
    shop.daemon.publish([]);
    shop.work();
    await until(() => shop.ran.length === 1);
    const [{ id, opts, priority, processedOn }] = shop.ran;
    assert.deepEqual([id, opts.delay, priority], [soon.id, 2000, 7]);
    assert.ok(processedOn >= soon.timestamp + 2000);
    const redis = await queue.client;
    const score = await redis.zscore(queue.toKey("delayed"), later.id);
    assert.equal(Math.floor(score / 4096), later.timestamp + HOUR_MS);
  });

  test("duplicates stay duplicates, and jobs that the application moved itself are left alone", async (t) => {
    const shop = await startShop(t);
    const queue = shop.client.guard(shop.plainQueue());
    await shop.plainQueue().add("charge", { n: -1 }, { jobId: "older", delay: HOUR_MS });
    await queue.add("charge", { n: -2 }, { jobId: "older" });
    const moved = await queue.add("charge", { n: -3 });
    const removed = await queue.add("charge", { n: -4 });
    await moved.changeDelay(HOUR_MS);
    await removed.remove();
    for (const n of [0, -5]) await queue.add("charge", { n }, { deduplication: { id: "once" } });
    for (const n of [-6, 1]) await queue.add("charge", { n }, { deduplication: { id: "last", replace: true } });

    shop.daemon.publish([]);
    shop.work();
    await until(() => shop.ran.length >= 2 && shop.daemon.stillDeferred() === 0);
    assert.deepEqual(shop.numbersRun(), [0, 1]);
    assert.deepEqual((await queue.getDelayed()).map((job) => job.data.n).sort(), [-1, -3]);
  });

  test("jobs stay deferred past their first deadline, and run once their producer has gone", async (t) => {
    const shop = await startShop(t);
    await shop.client.guard(shop.plainQueue(), { deferMs: 4000 }).addBulk(charges(500));
    shop.work();
    await sleep(7000);
    assert.deepEqual(shop.ran, []);
    await shop.client.close();
    await until(() => shop.ran.length === 500);
  });

  test("when dlqd dies, jobs are not released together but run at their deadlines", async (t) => {
    const shop = await startShop(t);
    const added = await shop.client.guard(shop.plainQueue(), { deferMs: 5000 }).add("charge", { n: 0 });
    shop.daemon.publish([lease({ ttl_seconds: 1 })]);
    await until(() => shop.client.leases()[0]?.ttl_seconds !== 600);
    shop.daemon.stop();
    shop.work();
    await until(() => shop.ran.length === 1);
    assert.ok(shop.ran[0].processedOn >= added.timestamp + 5000);
  });

  test("other producers take over, release at the workers' pace, and hold the rest at a relapse", async (t) => {
    const shop = await startShop(t);
    const queue = shop.client.guard(shop.plainQueue());
    await queue.addBulk(charges(300));
    await shop.client.close();
    const heirs = [await shop.connect(), await shop.connect()];
    for (const heir of heirs) heir.guard(shop.plainQueue());

    // The worker stops at the 20th job, so the release must stop soon after it.
    let resume;
    const resumed = new Promise((resolve) => {
      resume = resolve;
    });
    t.after(resume);
    shop.work("jobs", (job) => job.data.n === 19 && resumed);
    shop.daemon.publish([]);
    await until(() => shop.ran.length === 20);
    shop.daemon.publish([lease()]);
    await until(() => heirs.every((heir) => heir.leases().length === 1));
    resume();
    await until(() => shop.ran.length + shop.daemon.stillDeferred() === 300);
    assert.ok(shop.ran.length < 100, `${shop.ran.length} ran`);

    shop.daemon.publish([]);
    await until(() => shop.ran.length >= 300);
    assert.deepEqual(shop.numbersRun(), range(300));
  });

  test("each version is released when its own throttle lifts", async (t) => {
    const shop = await startShop(t);
    const queue = shop.client.guard(shop.plainQueue(), { version: (data) => data.n });
    await queue.addBulk(charges(2));
    shop.daemon.publish([lease({ version: "0" })]);
    shop.work();
    await until(() => shop.ran.length === 1);
    assert.deepEqual([shop.numbersRun(), await queue.getDelayedCount()], [[1], 1]);
  });

  test("with no live traffic, deferred jobs become the trickle that tests for a fix", async (t) => {
    const shop = await startShop(t);
    await shop.client.guard(shop.plainQueue()).addBulk(charges(100));
    shop.daemon.publish([lease({ admit: 0.01 })]);
    shop.work();
    await until(() => shop.ran.length === 2);
    assert.deepEqual(shop.numbersRun(), [0, 1]);
  });

  test("endless job types share one index, and all of them run", async (t) => {
    const shop = await startShop(t);
    shop.daemon.publish([lease({ job_type: null })]);
    await until(() => shop.client.leases()[0].job_type === null);
    const queue = shop.client.guard(shop.plainQueue());
    await queue.addBulk(range(130).map((n) => ({ name: `job-${n}`, data: { n } })));
    assert.equal(await (await queue.client).scard(queue.toKey("dlqd:groups")), 101);
    shop.daemon.publish([]);
    shop.work();
    await until(() => shop.ran.length === 130);
  });

  test("a job is added as it is if it repeats, if too many are deferred, or if Redis is nearly full", async (t) => {
    const shop = await startShop(t);
    const limited = shop.client.guard(shop.plainQueue(), { maxDeferred: 3 });
    await limited.add("charge", {}, { repeat: { every: HOUR_MS } });
    await limited.addBulk(charges(3));
    await until(() => shop.warnings.length === 1);
    assert.equal(await (await limited.add("charge", {})).getState(), "waiting");

    const queue = shop.client.guard(shop.plainQueue());
    const redis = await queue.client;
    await redis.set("ballast", "x".repeat(20_000_000));
    const used = Number((await redis.info("memory")).match(/used_memory:(\d+)/)[1]);
    await redis.config("SET", "maxmemory", Math.round(used / 0.9));
    await until(() => shop.warnings.length === 2);
    assert.match(shop.warnings.join(), /3 are deferred already.*Redis is nearly full/);
    assert.equal(await (await queue.add("charge", {})).getState(), "waiting");
  });
});

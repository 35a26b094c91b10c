// The client against a stand-in for dlqd: waiting, throwing, parking, reports, and a daemon that fails.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Client, ThrottledError } = require("../index.js");
const { lease, startDaemon, until } = require("./daemon.js");

const CHARGE = { queue: "jobs", jobType: "charge" };

/** Looks like a BullMQ queue without Redis, so its jobs wait and are not deferred. */
class Queue {
  name = "jobs";
  added = [];

  async add(name, data, options) {
    if (data?.invalid) throw new RangeError("invalid");
    this.added.push(name);
    return { name, data, options };
  }

  async addBulk(jobs) {
    this.added.push(...jobs.map((job) => job.name));
    return jobs;
  }
}

async function connect(context, leases, options) {
  const daemon = await startDaemon(context, leases);
  const errors = [];
  const client = new Client({ url: daemon.url, onError: (error) => errors.push(error), ...options });
  context.after(() => client.close());
  await until(() => daemon.requests.length === 2);
  return { daemon, client, errors };
}

test("a guarded queue passes arguments, results and errors through, and reports what was published", async (t) => {
  const { daemon, client } = await connect(t, [], { token: "secret" });
  const queue = client.guard(client.guard(new Queue()));
  assert.deepEqual(await queue.add("a", { n: 1 }, { delay: 2 }), { name: "a", data: { n: 1 }, options: { delay: 2 } });
  await assert.rejects(queue.add("a", { invalid: true }), RangeError);
  assert.deepEqual(await queue.addBulk([]), []);
  await queue.addBulk(Array.from({ length: 5000 }, () => ({ name: "b" })));
  for (let count = 0; count < 5000; count++) await queue.add("b");
  await until(() => daemon.reported() >= 10_001);
  assert.equal(daemon.reported(), 10_001);
  assert.deepEqual(daemon.reports[0], { type: "throughput", queue: "jobs", job_type: "a", count: 1 });
  assert.ok(daemon.requests.length < 10, "there is no request for each job");
  assert.ok(daemon.requests.every((request) => request.headers.authorization === "Bearer secret"));
});

test("a bulk with a throttled job is refused whole, so that retrying it adds nothing twice", async (t) => {
  const { client } = await connect(t, [lease({ version: "2" })]);
  const queue = client.guard(new Queue(), { mode: "throw", version: (data) => data.schema });
  const jobs = [1, 2].map((schema) => ({ name: "charge", data: { schema } }));
  await assert.rejects(queue.addBulk(jobs), { name: "ThrottledError", code: "DLQD_THROTTLED" });
  assert.deepEqual(queue.added, []);
  await queue.addBulk(jobs.slice(0, 1));
  assert.deepEqual(queue.added, ["charge"]);
});

test("any publish call waits for the release, while other job types go on", async (t) => {
  const { daemon, client } = await connect(t, [lease()]);
  const channel = {
    sent: [],
    send(type) {
      return this.sent.push(type);
    },
  };
  channel.send = client.guardPublish(channel.send, (jobType) => ({ queue: "jobs", jobType }), { maxWaitMs: Infinity });
  const waiting = channel.send("charge");
  assert.equal(await channel.send("email"), 1);
  daemon.publish([]);
  assert.equal(await waiting, 2);
});

test("by default a held call is published after a short wait, and each outcome is reported once", async (t) => {
  const { daemon, client, errors } = await connect(t, [lease()]);
  const publish = (number) => `published ${number}`;
  assert.equal(await client.guardPublish(publish, CHARGE)(1), "published 1");
  assert.equal(await client.guardPublish(publish, CHARGE, { park: (number) => `parked ${number}` })(2), "parked 2");
  await assert.rejects(client.admit(CHARGE, { mode: "throw" }), ThrottledError);
  await client.close();
  assert.deepEqual(["delayed", "parked", "refused"].map(daemon.held), [1, 1, 1]);
  assert.deepEqual([daemon.reported(), errors], [1, []]);
  assert.ok(daemon.requests[0].url.includes(`producer=${daemon.heldReports[0].producer}`));
});

test("a job whose parking function fails is published", async (t) => {
  const { client, errors } = await connect(t, [lease()]);
  const park = () => Promise.reject(new Error("the disk is full"));
  assert.equal(await client.guardPublish(() => "published", CHARGE, { park })(), "published");
  assert.match(errors[0].message, /cannot park.*the disk is full/);
});

test("another source's throttles are ignored on request", async (t) => {
  const { client } = await connect(t, [lease()], { source: "other", mode: "throw" });
  await client.admit(CHARGE);
});

test("when dlqd dies its lease runs out, and that is reported once", async (t) => {
  const { daemon, client, errors } = await connect(t, [lease()]);
  await assert.rejects(client.admit(CHARGE, { maxWaitMs: 60, afterWait: "throw" }), ThrottledError);
  const waiting = client.admit(CHARGE, { maxWaitMs: Infinity });
  daemon.publish([lease({ ttl_seconds: 2 })]);
  await until(() => client.leases()[0]?.ttl_seconds !== 600);
  daemon.stop();
  await waiting;
  await until(() => errors.length > 0);
  assert.deepEqual([client.leases(), errors.length], [[], 1]);
});

test("whatever dlqd answers, or if it never does, jobs pass", async (t) => {
  const answers = [
    (reply) => reply.writeHead(401).end('{"error":"send a valid token"}'),
    (reply) => reply.end("<html>"),
    (reply) => reply.end('{"throttles":[null,{"admit":"0"}]}'),
    (reply) => reply.writeHead(200).write("{", () => reply.destroy()),
    undefined,
  ];
  for (const answer of answers) {
    const daemon = await startDaemon(t);
    const errors = [];
    daemon.override = (_, reply) => [answer?.(reply)];
    const client = new Client({ url: daemon.url, token: "secret", onError: (error) => errors.push(error.message) });
    await client.admit(CHARGE, { mode: "throw" });
    await until(() => !answer || errors.length > 0);
    assert.ok(errors.every((message) => message.startsWith("cannot ") && !message.includes("secret")));
    await client.close();
  }
});

test("reports that could not be sent follow later, with their time", async (t) => {
  const { daemon, client, errors } = await connect(t);
  daemon.override = (request, reply) => request.method === "POST" && reply.writeHead(503).end();
  await client.admit(CHARGE);
  await until(() => errors.length === 1);
  daemon.override = () => false;
  await until(() => daemon.reported() === 1);
  assert.ok(daemon.reports[0].at <= Date.now());
});

test("closing lets waiting jobs go", async (t) => {
  const { client } = await connect(t, [lease()]);
  const waiting = client.admit(CHARGE, { maxWaitMs: Infinity });
  await client.close();
  await waiting;
});

test("a wrong option is named at once", async (t) => {
  for (const [name, value] of Object.entries({ url: "redis://x", mode: "drop", maxWaitMs: "1s", afterWait: "drop" })) {
    assert.throws(() => new Client({ [name]: value }), new RegExp(`TypeError: ${name} must`));
  }
  const { client } = await connect(t);
  await assert.rejects(client.admit({ jobType: "charge" }), /name of its queue/);
});

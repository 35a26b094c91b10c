// A stand-in for dlqd on loopback. The real one is used by the daemon's own tests.
const { once } = require("node:events");
const http = require("node:http");
const { text } = require("node:stream/consumers");
const { setTimeout: sleep } = require("node:timers/promises");

/** A lease that pauses `charge` jobs in the queue `jobs`, with some fields replaced. */
const lease = (more) => ({
  source: "main",
  queue: "jobs",
  job_type: "charge",
  version: null,
  admit: 0,
  ttl_seconds: 600,
  reason: "it fails",
  ...more,
});

/**
 * Starts the stand-in. `publish` changes its leases, and `reported`, `held` and `stillDeferred` sum up what clients
 * sent.
 * A test can set `override` to a function that answers a request itself, and returns true if it does.
 */
async function startDaemon(context, throttles = []) {
  const daemon = { throttles, revision: 1, reports: [], heldReports: [], requests: [], override: () => false };
  const polls = [];
  const answer = (reply) =>
    reply.setHeader("dlqd-revision", daemon.revision).end(JSON.stringify({ throttles: daemon.throttles }));
  const server = http.createServer(async (request, reply) => {
    const body = await text(request);
    daemon.requests.push(request);
    if (daemon.override(request, reply)) return;
    if (request.url === "/v1/throttles/report") {
      daemon.heldReports.push(JSON.parse(body));
      reply.writeHead(204).end();
    } else if (body) {
      daemon.reports.push(...body.split("\n").map((line) => JSON.parse(line)));
      reply.end("{}");
    } else if (request.url.endsWith(`after=${daemon.revision}`)) polls.push(reply);
    else answer(reply);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  daemon.url = `http://127.0.0.1:${server.address().port}`;
  daemon.publish = (throttles) => {
    Object.assign(daemon, { throttles, revision: daemon.revision + 1 });
    polls.splice(0).forEach(answer);
  };
  daemon.reported = () => daemon.reports.reduce((sum, report) => sum + report.count, 0);
  daemon.held = (outcome) =>
    daemon.heldReports.flatMap((report) => report.throttles).reduce((sum, entry) => sum + entry[outcome], 0);
  daemon.stillDeferred = () =>
    daemon.heldReports
      .findLast((report) => report.deferred.length > 0)
      ?.deferred.reduce((sum, entry) => sum + entry.jobs, 0);
  daemon.stop = () => server.close().closeAllConnections();
  context.after(daemon.stop);
  return daemon;
}

async function until(done) {
  for (const deadline = performance.now() + 60_000; !done(); await sleep(10)) {
    if (performance.now() > deadline) throw new Error(`gave up waiting for ${done}`);
  }
}

module.exports = { lease, startDaemon, until };

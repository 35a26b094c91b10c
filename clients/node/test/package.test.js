// The package as users get it: packed, installed, and run in a process of its own.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { test } = require("node:test");
const execFile = require("node:util").promisify(require("node:child_process").execFile);
const { lease, startDaemon, until } = require("./daemon.js");

test("installed from its tarball", async (t) => {
  const cwd = fs.mkdtempSync(path.join(os.tmpdir(), "dlqd-client-"));
  t.after(() => fs.rmSync(cwd, { recursive: true }));
  fs.writeFileSync(path.join(cwd, "package.json"), "{}");
  const packed = await execFile("npm", ["pack", "--silent", path.join(__dirname, "..")], { cwd });
  await execFile("npm", ["install", "--offline", "--no-audit", `./${packed.stdout.trim()}`], { cwd });
  assert.deepEqual(fs.readdirSync(path.join(cwd, "node_modules")), [".package-lock.json", "dlqd-client"]);

  const run = async (daemon, type, script) => {
    const options = { cwd, env: { DLQD_SERVER: daemon.url }, timeout: 20_000 };
    return (await execFile(process.execPath, [`--input-type=${type}`, "-e", script], options)).stdout;
  };
  const publish = `admit({ queue: "jobs", jobType: "charge" }).then(() => console.log("published"))`;

  await t.test("it serves both module systems, reports its last jobs and lets the process end", async (t) => {
    const daemon = await startDaemon(t);
    const names = "{ admit, guard, guardPublish, Client, ThrottledError }";
    assert.equal(await run(daemon, "module", `import ${names} from "dlqd-client"; ${publish}`), "published\n");
    // This one lives long enough to be in the middle of a long poll.
    const later = `const ${names} = require("dlqd-client"); ${publish}; setTimeout(() => {}, 300)`;
    assert.equal(await run(daemon, "commonjs", later), "published\n");
    assert.equal(daemon.reported(), 2);
  });

  await t.test("a daemon that hangs does not keep the process alive", async (t) => {
    const daemon = await startDaemon(t);
    daemon.override = () => true;
    assert.equal(await run(daemon, "module", `import { admit } from "dlqd-client"; ${publish}`), "published\n");
  });

  await t.test("a waiting job does", async (t) => {
    const daemon = await startDaemon(t, [lease()]);
    const script = `const client = new (require("dlqd-client").Client)();
      const timer = setInterval(() => {
        if (client.leases().length === 0) return;
        clearInterval(timer);
        client.admit({ queue: "jobs", jobType: "email" });
        client.admit({ queue: "jobs", jobType: "charge" }, { maxWaitMs: Infinity })
          .then(() => console.log("published"));
      }, 10);`;
    const output = run(daemon, "commonjs", script);
    await until(() => daemon.reported() === 1);
    daemon.publish([]);
    assert.equal(await output, "published\n");
  });
});

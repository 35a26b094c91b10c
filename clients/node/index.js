// The package's entry point: the `Client` class, and shortcuts that use one shared client.
const { Client } = require("./src/client.js");
const { ThrottledError } = require("./src/gates.js");

/** @type {Client | undefined} */
let client;

function shared() {
  client ??= new Client();
  return client;
}

/** @type {Client["guard"]} */
const guard = (queue, options) => shared().guard(queue, options);
/** @type {Client["guardPublish"]} */
const guardPublish = (publish, job, options) => shared().guardPublish(publish, job, options);
/** @type {Client["admit"]} */
const admit = (job, options) => shared().admit(job, options);

// Node finds the names for `import` in this literal, so both module systems share one copy.
module.exports = { Client, ThrottledError, admit, guard, guardPublish };

// Requests that do not keep the process alive, which rules out `fetch`.
const http = require("node:http");
const https = require("node:https");

// Node cannot exit while a socket connects, so that is kept short.
const CONNECT_TIMEOUT_MS = 2000;
const MAX_ANSWER_BYTES = 16 << 20;

/** dlqd answered, and would answer the same again. */
class Refusal extends Error {}

class Connection {
  #base;
  #headers;
  #transport;
  #agent;

  /** @param {string} url @param {string | undefined} token */
  constructor(url, token) {
    const whole = `${url.includes("://") ? "" : "http://"}${url.replace(/\/$/, "")}/`;
    if (!/^https?:/.test(whole) || !URL.canParse(whole)) throw new TypeError("url must be an http or https address");
    this.#base = new URL(whole);
    this.#headers = token ? { authorization: `Bearer ${token}` } : {};
    this.#transport = this.#base.protocol === "https:" ? https : http;
    this.#agent = new this.#transport.Agent({ keepAlive: true });
  }

  get host() {
    return this.#base.host;
  }

  /**
   * A POST if there is a body. Only one that is `awaited` keeps the process alive.
   * @param {string} path
   * @param {{ timeoutMs: number, body?: string, awaited?: boolean }} options
   */
  async request(path, { timeoutMs, body, awaited = false }) {
    const options = { method: body ? "POST" : "GET", headers: this.#headers, agent: this.#agent };
    const request = this.#transport.request(new URL(path, this.#base), options);
    const giveUp = () => request.destroy(new Error("it did not answer in time"));
    const timers = [
      setTimeout(giveUp, timeoutMs).unref(),
      setTimeout(() => request.socket?.connecting && giveUp(), CONNECT_TIMEOUT_MS).unref(),
    ];
    if (!awaited) request.on("socket", (socket) => socket.unref());
    try {
      /** @type {http.IncomingMessage} */
      const answer = await new Promise((resolve, reject) =>
        request.on("response", resolve).on("error", reject).end(body),
      );
      let text = "";
      for await (const chunk of answer.setEncoding("utf8")) {
        text += chunk;
        if (text.length > MAX_ANSWER_BYTES) throw new Error("its answer is too long");
      }
      const status = answer.statusCode ?? 0;
      if (status >= 300) throw new (status < 500 ? Refusal : Error)(`it answered ${status} ${text.slice(0, 300)}`);
      return { text, headers: answer.headers };
    } finally {
      timers.forEach(clearTimeout);
    }
  }

  close() {
    this.#agent.destroy();
  }
}

module.exports = { Connection, Refusal };

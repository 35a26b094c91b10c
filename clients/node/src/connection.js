// HTTP requests to dlqd. They must not keep the process alive, and `fetch` cannot promise that.
const http = require("node:http");
const https = require("node:https");

// Node cannot exit while a socket connects, so that is kept short.
const CONNECT_TIMEOUT_MS = 2000;
const MAX_ANSWER_BYTES = 16 << 20;

/** An answer that says that the request is wrong. Sending it again would not help. */
class RefusedRequest extends Error {}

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
   * Sends a GET, or a POST if there is a body. Only a request that sets `keepsProcessAlive` holds up the process's
   * exit.
   * @param {string} path
   * @param {{ timeoutMs: number, body?: string, keepsProcessAlive?: boolean }} options
   */
  async request(path, { timeoutMs, body, keepsProcessAlive = false }) {
    const options = { method: body ? "POST" : "GET", headers: this.#headers, agent: this.#agent };
    const request = this.#transport.request(new URL(path, this.#base), options);
    const giveUp = () => request.destroy(new Error("it did not answer in time"));
    const timers = [
      setTimeout(giveUp, timeoutMs).unref(),
      setTimeout(() => request.socket?.connecting && giveUp(), CONNECT_TIMEOUT_MS).unref(),
    ];
    if (!keepsProcessAlive) request.on("socket", (socket) => socket.unref());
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
      if (status >= 300) {
        const message = `it answered ${status} ${text.slice(0, 300)}`;
        throw status < 500 ? new RefusedRequest(message) : new Error(message);
      }
      return { text, headers: answer.headers };
    } finally {
      timers.forEach(clearTimeout);
    }
  }

  close() {
    this.#agent.destroy();
  }
}

module.exports = { Connection, RefusedRequest };

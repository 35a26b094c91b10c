"""What the BullMQ benchmarks share: a Redis server of their own, and the Node application in bench.js."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from common import ROOT, TOOLS, cpu_seconds, free_port, running, wait_until

PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
NODE_ENV = {**os.environ, "NODE_PATH": str(TOOLS / "bullmq/node_modules")}


class Redis:
    def __init__(self, pid: int, port: int) -> None:
        self.pid = pid
        self.port = port
        self.url = f"redis://127.0.0.1:{port}"

    def call(self, *words: str) -> Any:
        """Runs one Redis command."""
        reply = subprocess.run(["redis-cli", "-p", str(self.port), "--json", *words], capture_output=True, check=False)
        return json.loads(reply.stdout or "null")

    def commands_processed(self) -> int:
        """How many commands the server has run since `CONFIG RESETSTAT`."""
        stats = subprocess.check_output(["redis-cli", "-p", str(self.port), "INFO", "stats"], text=True)
        return int(stats.split("total_commands_processed:")[1].split()[0])

    def node(self, *args: object) -> list[str]:
        """The command line that runs bench.js against this server."""
        return ["node", str(ROOT / "tests/fixtures/bullmq/bench.js"), str(self.port), *map(str, args)]

    def run(self, *args: object) -> Any:
        """Runs a command of bench.js to its end, and returns its result."""
        return json.loads(subprocess.check_output(self.node(*args), env=NODE_ENV) or "null")

    def cost(self, work: Callable[[], object]) -> dict[str, float]:
        """Measures how long a piece of work takes, and how much it loads Redis."""
        self.call("SLOWLOG", "RESET")
        cpu_before = cpu_seconds(self.pid)
        started = time.monotonic()
        work()
        seconds = time.monotonic() - started
        used = cpu_seconds(self.pid) - cpu_before
        slow = [entry[2] / 1000 for entry in self.call("SLOWLOG", "GET", "-1")]
        return {"seconds": seconds, "redis_cpu_seconds": used, "slowest_command_ms": max(slow, default=0.0)}


@contextmanager
def redis() -> Iterator[Redis]:
    port = free_port()
    options = ["--bind", "127.0.0.1", "--save", "", "--slowlog-log-slower-than", "200", "--slowlog-max-len", "100000"]
    command = ["redis-server", "--port", str(port), *options]
    with tempfile.TemporaryDirectory() as folder, running(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        server = Redis(process.pid, port)
        wait_until("Redis", lambda: server.call("PING"))
        yield server

"""dlqd on BullMQ: a large backlog, a busy queue, a flood, and memory. Arguments pick among these."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from common import (
    BINARY,
    ROOT,
    TOOLS,
    Daemon,
    cpu_seconds,
    daemon,
    fetch,
    free_port,
    memory_mib,
    quantile,
    report,
    running,
    wait_until,
    webhook,
)

BACKLOG = 200_000
FLOODS = 20
PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
NODE_ENV = {**os.environ, "NODE_PATH": str(TOOLS / "bullmq/node_modules")}


class Redis:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port, self.url = pid, port, f"redis://127.0.0.1:{port}"

    def call(self, *words: str) -> Any:
        reply = subprocess.run(["redis-cli", "-p", str(self.port), "--json", *words], capture_output=True, check=False)
        return json.loads(reply.stdout or "null")

    def node(self, *args: object) -> list[str]:
        return ["node", str(ROOT / "tests/fixtures/bullmq/bench.js"), str(self.port), *map(str, args)]

    def run(self, *args: object) -> Any:
        return json.loads(subprocess.check_output(self.node(*args), env=NODE_ENV) or "null")

    def cost(self, work: Callable[[], object]) -> dict[str, float]:
        """What a piece of work takes, and what it takes from Redis."""
        self.call("SLOWLOG", "RESET")
        cpu, started = cpu_seconds(self.pid), time.monotonic()
        work()
        seconds, used = time.monotonic() - started, cpu_seconds(self.pid) - cpu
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


def has_read_backlog(dlqd: Daemon) -> bool:
    return bool(sum(cause["backlog"] for cause in dlqd.get("/v1/causes?limit=1000")["causes"]) >= BACKLOG)


def backlog() -> None:
    with redis() as server:
        server.run("fail", BACKLOG)
        report("bullmq getFailed", **server.cost(lambda: server.run("getFailed", 500)))
        report("bullmq scan", **server.cost(lambda: subprocess.check_output([BINARY, "scan", server.url])))
        peaks = []

        def first_start() -> None:
            with daemon(server.url) as dlqd:
                wait_until("the backlog", lambda: has_read_backlog(dlqd), every=0.05)
                peaks.append(memory_mib(dlqd.process.pid, "VmHWM"))

        report("bullmq first start", **server.cost(first_start), peak_mib=peaks[0])
        flood(server)


def busy() -> None:
    """At 5,000 jobs a second, and at the most that the workers can do. Runs with and without dlqd alternate."""
    for work, rate, seconds in (("5000 jobs/s", 5000, 3), ("flat out", 30_000, 1)):
        alone, watched, missed, cpu = [], [], 0.0, []
        for _ in range(3):
            with redis() as server:
                alone.append(server.run("complete", rate, seconds)["rate"])
            with redis() as server, daemon(server.url) as dlqd:
                server.run("complete", 100, 0.1)
                wait_until("the queue", lambda: b"dlqd_depth{" in fetch(dlqd.url + "/metrics"))
                before, started = cpu_seconds(dlqd.process.pid), time.monotonic()
                watched.append(server.run("complete", rate, seconds)["rate"])
                cpu.append((cpu_seconds(dlqd.process.pid) - before) / (time.monotonic() - started))
                time.sleep(0.3)
                missed += dlqd.metric("dlqd_missed_events_total")
        without, beside = statistics.median(alone), statistics.median(watched)
        figures = {"alone": without, "watched": beside, "slowdown_percent": 100 * (1 - beside / without)}
        report(f"bullmq following {work}", **figures, missed_events=missed, dlqd_cores=statistics.median(cpu))


def flood(large: Redis | None = None) -> None:
    """From the first death of a flood to the webhook. With `large`, dlqd is reading that server's backlog meanwhile."""
    delays = []
    with redis() as server, running(server.node("flood", FLOODS), env=NODE_ENV, **PIPES) as app:
        assert app.stdin and app.stdout and json.loads(app.stdout.readline())["ready"]
        for number in range(FLOODS // 2 if large else FLOODS):
            queue = f"queue-{number}"
            config = f"[sources.main]\nurl = '{server.url}'\ninclude = '{queue}'\n"
            config += f"[sources.large]\nurl = '{large.url}'" if large else ""
            with webhook() as (url, calls), daemon("--webhook", url, config=config) as dlqd:
                wait_until(queue, partial(shows, dlqd, queue))
                time.sleep(random.uniform(0.1, 0.3))
                print(number, file=app.stdin)
                began = json.loads(app.stdout.readline())["began"]
                wait_until("an alert", lambda: calls, patience=30)
                delays.append(calls[0][0] - began)
    work = "bullmq flood to webhook" + (" during a catch-up" if large else "")
    report(work, floods=len(delays), p50_seconds=quantile(delays, 0.5), p99_seconds=quantile(delays, 0.99))


def prometheus_flood() -> None:
    """The same floods through an exporter, Prometheus and Alertmanager, with a rule that has no `for`."""
    exporter, alertmanager, prometheus = (f"127.0.0.1:{free_port()}" for _ in range(3))
    with redis() as server, webhook() as (url, calls), tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rule = {"alert": "Flood", "expr": 'bullmq_job_count{state="failed"} > 20'}
        scrape = {"job_name": "bullmq", "static_configs": [{"targets": [exporter]}]}
        configs = {
            "rules": {"groups": [{"name": "floods", "rules": [rule]}]},
            "prometheus": {
                "global": {"scrape_interval": "15s", "evaluation_interval": "15s"},
                "rule_files": ["rules"],
                "scrape_configs": [scrape],
                "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            },
            "alertmanager": {
                "route": {"receiver": "hook", "group_by": ["queue"]},
                "receivers": [{"name": "hook", "webhook_configs": [{"url": url}]}],
            },
        }
        for name, config in configs.items():
            Path(folder, name).write_text(json.dumps(config))
        for command in (
            server.node("exporter", FLOODS, exporter.split(":")[1]),
            f"prometheus --config.file=prometheus --storage.tsdb.path=p --web.listen-address={prometheus}".split(),
            ["prometheus-alertmanager", "--config.file=alertmanager", "--storage.path=a", "--cluster.listen-address="]
            + [f"--web.listen-address={alertmanager}"],
        ):
            stack.enter_context(running(command, cwd=folder, env=NODE_ENV, stderr=subprocess.DEVNULL))
        app = stack.enter_context(running(server.node("flood", FLOODS), env=NODE_ENV, **PIPES))
        assert app.stdin and app.stdout and json.loads(app.stdout.readline())["ready"]
        wait_until("a scrape", lambda: b"bullmq" in fetch(f"http://{prometheus}/api/v1/query?query=up"), every=0.5)
        began = {}
        for number in range(FLOODS):
            print(number, file=app.stdin)
            began[f"queue-{number}"] = json.loads(app.stdout.readline())["began"]
            time.sleep(15 / FLOODS - 0.5)
        wait_until("the alerts", lambda: len(calls) >= FLOODS, patience=120)
    delays = [at - began[body["groupLabels"]["queue"]] for at, body in calls]
    figures = {"best_seconds": min(delays), "p50_seconds": quantile(delays, 0.5), "p99_seconds": quantile(delays, 0.99)}
    report("prometheus and alertmanager flood to webhook", floods=len(delays), **figures)


def shows(dlqd: Daemon, queue: str) -> bool:
    return f'"{queue}"'.encode() in fetch(dlqd.url + "/metrics")


def memory() -> None:
    for count in (200, 1000):
        with redis() as server:
            server.run("queues", count)
            port = free_port()
            with daemon(server.url) as dlqd, running(server.node("exporter", count, port), env=NODE_ENV) as exporter:
                wait_until("every queue", lambda: dlqd.metric("dlqd_depth") == 2 * count)  # noqa: B023
                for url in [f"http://127.0.0.1:{port}/", dlqd.url + "/metrics"] * 3:
                    wait_until("a scrape", partial(fetch, url))
                    time.sleep(0.7)
                before = [cpu_seconds(pid) for pid in (dlqd.process.pid, server.pid)]
                time.sleep(5)
                report(
                    f"bullmq idle with {count} queues",
                    dlqd_mib=memory_mib(dlqd.process.pid),
                    dlqd_private_mib=memory_mib(dlqd.process.pid, "RssAnon"),
                    node_exporter_mib=memory_mib(exporter.pid),
                    node_exporter_private_mib=memory_mib(exporter.pid, "RssAnon"),
                    dlqd_cores=(cpu_seconds(dlqd.process.pid) - before[0]) / 5,
                    redis_cores=(cpu_seconds(server.pid) - before[1]) / 5,
                )


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {
        "backlog": backlog,
        "busy": busy,
        "flood": flood,
        "prometheus": prometheus_flood,
        "memory": memory,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()

"""Measures dlqd on BullMQ. Name the parts to run, or none for all of them.

backlog     reading 200,000 failed jobs, beside BullMQ's own getFailed
busy        following a busy queue, and how much that slows its workers
flood       the time from a flood of dead letters to the webhook
prometheus  the same time through an exporter, Prometheus and Alertmanager
memory      memory and CPU with many idle queues
idle        commands a second with three idle queues
slow_link   scan, watch, alert and replay with 1,000 queues, 40 ms away
large       memory and stalls through every operation on 2,000,000 failed jobs (DLQD_BENCH_JOBS sets the number)
"""

import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bullmq_large import large
from bullmq_slow_link import over_slow_link
from common import (
    BINARY,
    Daemon,
    cpu_seconds,
    daemon,
    fetch,
    free_port,
    memory_mib,
    quantile,
    report,
    run_parts,
    running,
    wait_until,
    webhook,
)
from redis_server import NODE_ENV, PIPES, Redis, redis

BACKLOG = 200_000
FLOODS = 20


def has_read_backlog(dlqd: Daemon) -> bool:
    return bool(sum(cause["backlog"] for cause in dlqd.get("/v1/causes?limit=1000")["causes"]) >= BACKLOG)


def backlog() -> None:
    """Reads a large failed set with BullMQ's own API, with `dlqd scan`, and with a daemon's first start."""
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
        alone = []
        watched = []
        cpu = []
        missed = 0.0
        for _ in range(3):
            with redis() as server:
                alone.append(server.run("complete", rate, seconds)["rate"])
            with redis() as server, daemon(server.url) as dlqd:
                server.run("complete", 100, 0.1)
                wait_until("the queue", lambda: b"dlqd_depth{" in fetch(dlqd.url + "/metrics"))
                before = cpu_seconds(dlqd.process.pid)
                started = time.monotonic()
                watched.append(server.run("complete", rate, seconds)["rate"])
                cpu.append((cpu_seconds(dlqd.process.pid) - before) / (time.monotonic() - started))
                time.sleep(0.3)
                missed += dlqd.metric("dlqd_missed_events_total")
        without = statistics.median(alone)
        beside = statistics.median(watched)
        figures = {"alone": without, "watched": beside, "slowdown_percent": 100 * (1 - beside / without)}
        report(f"bullmq following {work}", **figures, missed_events=missed, dlqd_cores=statistics.median(cpu))


def flood(catching_up: Redis | None = None) -> None:
    """From the first death of a flood to the webhook. dlqd reads the backlog of `catching_up` meanwhile."""
    delays = []
    with redis() as server, running(server.node("flood", FLOODS), env=NODE_ENV, **PIPES) as app:
        assert app.stdin and app.stdout and json.loads(app.stdout.readline())["ready"]
        for number in range(FLOODS // 2 if catching_up else FLOODS):
            queue = f"queue-{number}"
            config = f"[sources.main]\nurl = '{server.url}'\ninclude = '{queue}'\n"
            config += f"[sources.large]\nurl = '{catching_up.url}'" if catching_up else ""
            with webhook() as (url, calls), daemon("--webhook", url, config=config) as dlqd:
                wait_until(queue, partial(shows, dlqd, queue))
                time.sleep(random.uniform(0.1, 0.3))
                print(number, file=app.stdin)
                began = json.loads(app.stdout.readline())["began"]
                wait_until("an alert", lambda: calls, patience=30)
                delays.append(calls[0][0] - began)
    work = "bullmq flood to webhook" + (" during a catch-up" if catching_up else "")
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
    """Compares an idle daemon with the smallest possible Node exporter of the same queues."""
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


def idle() -> None:
    """Counts the commands that three idle queues cost, at the default poll interval and at a longer one."""
    for interval, seconds in (("100ms", 8), ("1s", 40)):
        with redis() as server:
            server.run("queues", 3)
            with daemon(config=f"[sources.main]\nurl = '{server.url}'\nbullmq.poll_interval = '{interval}'"):
                # The first audit comes three seconds after the start.
                time.sleep(5)
                server.call("CONFIG", "RESETSTAT")
                time.sleep(seconds)
                report(f"bullmq idle at {interval}", commands_per_second=server.commands_processed() / seconds)


if __name__ == "__main__":
    run_parts(
        {
            "backlog": backlog,
            "busy": busy,
            "flood": flood,
            "prometheus": prometheus_flood,
            "memory": memory,
            "idle": idle,
            "slow_link": over_slow_link,
            "large": large,
        }
    )

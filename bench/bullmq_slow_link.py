"""The part `slow_link` of bullmq.py: 1,000 queues on a Redis that is 40 ms away in each direction.

Only dlqd uses the slow link. The workers reach Redis directly.
"""

import json
import subprocess
import time
from contextlib import suppress
from typing import Any

from common import BINARY, Daemon, cpu_seconds, daemon, fetch, quantile, report, running, slow_link, wait_until, webhook
from redis_server import NODE_ENV, PIPES, Redis, redis

QUEUES = 1000
ROUND_TRIP_SECONDS = 0.08
JOBS_PER_SECOND = 500
LOAD_SECONDS = 15
FLOODS = 10
REPLAYED_JOBS = 2000

Calls = list[tuple[float, Any]]


def over_slow_link() -> None:
    with redis() as server, slow_link(server.port) as port, webhook() as (webhook_url, calls):
        server.run("queues", QUEUES)
        slow_url = f"redis://127.0.0.1:{port}"
        scan(server.url, slow_url)
        config = f"[sources.main]\nurl = '{slow_url}?replay=on'\n[metrics]\nmax_queues = {2 * QUEUES}"
        with daemon("--webhook", webhook_url, config=config) as dlqd:
            wait_until("every queue", lambda: dlqd.metric("dlqd_depth") == 2 * QUEUES, every=0.2)
            report("bullmq slow link first start", seconds_to_all_depths=time.monotonic() - dlqd.started)
            count_deleted_jobs(server, dlqd)
            floods(server, calls)
            report("bullmq slow link replay", **replay(server, dlqd))
    with redis() as server, daemon(f"{server.url}?replay=on") as dlqd:
        report("bullmq fast link replay", **replay(server, dlqd))


def scan(fast_url: str, slow_url: str) -> None:
    """The scan cannot have waited for more round trips than fit into its whole time."""
    seconds = []
    for url in (fast_url, slow_url):
        started = time.monotonic()
        found = json.loads(subprocess.check_output([BINARY, "scan", url, "--json"]))
        seconds.append(time.monotonic() - started)
        assert sum(queue["dead_letters"] for queue in found["queues"]) == 2 * QUEUES
    fast, slow = seconds
    report("bullmq slow link scan", seconds=slow, fast_seconds=fast, round_trips_at_most=slow / ROUND_TRIP_SECONDS)


def count_deleted_jobs(server: Redis, dlqd: Daemon) -> None:
    """The jobs are deleted when they die, so a death whose event is missed cannot be found later."""
    cpu_before = cpu_seconds(dlqd.process.pid)
    dead = server.run("lossy", JOBS_PER_SECOND, LOAD_SECONDS)["dead"]
    cores = (cpu_seconds(dlqd.process.pid) - cpu_before) / LOAD_SECONDS
    with suppress(TimeoutError):
        wait_until("every death", lambda: dlqd.metric("dlqd_dead_letters_total") >= dead, patience=5, every=0.5)
    counted = int(dlqd.metric("dlqd_dead_letters_total"))
    missed = int(dlqd.metric("dlqd_missed_events_total"))
    work = f"bullmq slow link at {JOBS_PER_SECOND} jobs/s"
    report(work, dead=dead, counted=counted, missed_events=missed, dlqd_cores=cores)


def floods(server: Redis, calls: Calls) -> None:
    """Times each flood from its first death to the webhook, while the busy queue goes on."""
    delays = []
    busy_queue = server.node("lossy", JOBS_PER_SECOND, 600)
    with running(busy_queue, env=NODE_ENV), running(server.node("flood", FLOODS), env=NODE_ENV, **PIPES) as app:
        assert app.stdin and app.stdout and json.loads(app.stdout.readline())["ready"]
        for number in range(FLOODS):
            print(number, file=app.stdin)
            began = json.loads(app.stdout.readline())["began"]
            delays.append(wait_for_alert(calls, f"queue-{number}", began) - began)
            time.sleep(0.5)
    figures = {"p50_seconds": quantile(delays, 0.5), "worst_seconds": max(delays)}
    report("bullmq slow link flood to webhook", floods=FLOODS, **figures)


def wait_for_alert(calls: Calls, queue: str, since: float) -> float:
    """Returns the time of the first call since `since` that names the queue."""

    def arrivals() -> list[float]:
        return [at for at, body in calls if at >= since and f'"{queue}"' in json.dumps(body)]

    wait_until(f"an alert on {queue}", arrivals, patience=30)
    return arrivals()[0]


def replay(server: Redis, dlqd: Daemon) -> dict[str, float]:
    """Times a plan and its run, with the default stages and rate."""
    server.run("fail", REPLAYED_JOBS)
    wait_until("the queue", lambda: b'queue="backlog"' in fetch(dlqd.url + "/metrics"), every=0.2)
    command = [BINARY, "replay", "--server", dlqd.url, "--json"]
    with running(server.node("fixed"), env=NODE_ENV):
        started = time.monotonic()
        plan = json.loads(subprocess.check_output([*command, "--queue", "backlog"]))
        planned = time.monotonic()
        run = json.loads(subprocess.check_output([*command, "approve", plan["id"]]))
    assert run["progress"]["succeeded"] == REPLAYED_JOBS, run
    return {"jobs": REPLAYED_JOBS, "plan_seconds": planned - started, "run_seconds": time.monotonic() - planned}

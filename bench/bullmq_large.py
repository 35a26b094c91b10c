"""The part `large` of bullmq.py: every operation on 2,000,000 failed jobs, with the daemon's memory and stalls.

Real workers would need an hour to fail so many jobs, so a script writes them into Redis in BullMQ's format.
"""

import json
import os
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from common import BINARY, Daemon, daemon, fetch, memory_mib, report, running, wait_until
from redis_server import NODE_ENV, Redis, redis

JOBS = int(os.environ.get("DLQD_BENCH_JOBS", "2000000"))
JOBS_PER_SCRIPT = 50_000
# Too many for BullMQ's default event stream, so that the restart finds a gap in it.
JOBS_IN_GAP = 5000
# This call goes through the engine and does almost nothing there, so its time is the time that the engine was busy.
PROBE_PATH = "/v1/replays/none"
PROBE_INTERVAL_SECONDS = 0.02

# The arguments are the first and last job number, and the time at which the first job of all died.
# Each job has one of 50 causes, and ten die in each millisecond.
WRITE_JOBS = """
local first, last, start = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
for id = first, last do
  local step = string.char(97 + id % 50 % 26, 97 + math.floor(id % 50 / 26))
  local reason = 'order ' .. id .. ' was refused by step ' .. step
  local stack = '["Error: ' .. reason .. '\\\\n    at Checkout.step' .. step .. ' (/srv/app/checkout.js:10:17)"]'
  local at = start + math.floor(id / 10)
  redis.call('HSET', 'bull:backlog:' .. id, 'name', 'type-' .. id % 5, 'data', '{}', 'opts', '{"attempts":0}',
    'timestamp', at - 50, 'finishedOn', at, 'atm', 1, 'ats', 1, 'failedReason', reason, 'stacktrace', stack)
  redis.call('ZADD', 'bull:backlog:failed', at, id)
end
redis.call('SET', 'bull:backlog:id', last)
redis.call('HSET', 'bull:backlog:meta', 'opts.maxLenEvents', 10000)
"""


def large() -> None:
    with redis() as server, tempfile.TemporaryDirectory() as folder:
        write_jobs(server)
        url = f"{server.url}?replay=on"
        with daemon(url, folder=Path(folder)) as dlqd, measured("first start", dlqd):
            wait_until("the backlog", lambda: counted(dlqd) == JOBS, patience=1200, every=0.5)
        server.run("fail", JOBS_IN_GAP)
        scan(server)
        with daemon(url, folder=Path(folder)) as dlqd, running(server.node("fixed"), env=NODE_ENV):
            with measured("restart after a gap", dlqd):
                wait_until("the gap's deaths", lambda: counted(dlqd) == JOBS + JOBS_IN_GAP, patience=1200, every=0.5)
            replay_and_dismiss(dlqd)
            with measured("export", dlqd), urllib.request.urlopen(dlqd.url + "/v1/export") as export:
                while export.read(1 << 20):
                    pass
            with measured("pages", dlqd):
                cause = dlqd.get("/v1/causes")["causes"][0]["cause"]
                for path in ("/", "/causes", f"/cause?id={cause}", "/queue?queue=backlog", "/replays"):
                    fetch(dlqd.url + path)
                fetch(dlqd.url + "/metrics")


def write_jobs(server: Redis) -> None:
    # Compact hashes keep Redis itself near 1 GB.
    server.call("CONFIG", "SET", "hash-max-listpack-value", "512")
    start = int(time.time() - 86_400) * 1000
    for first in range(1, JOBS + 1, JOBS_PER_SCRIPT):
        server.call("EVAL", WRITE_JOBS, "0", str(first), str(min(JOBS, first + JOBS_PER_SCRIPT - 1)), str(start))
    assert server.call("ZCARD", "bull:backlog:failed") == JOBS


def counted(dlqd: Daemon) -> int:
    """How many dead letters the daemon has counted, as backlog or as inflow."""
    return sum(cause["backlog"] + cause["dead_letters"] for cause in dlqd.get("/v1/causes?limit=1000")["causes"])


def scan(server: Redis) -> None:
    """`dlqd scan` is a process of its own, so its memory is measured apart from the daemon's."""
    started = time.monotonic()
    peak = 0.0
    with running([BINARY, "scan", server.url], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # A process that has just ended has no memory left to report.
            with suppress(KeyError):
                peak = memory_mib(process.pid, "VmHWM")
            time.sleep(0.02)
        assert process.returncode == 0
    report("bullmq large scan", jobs=JOBS, seconds=time.monotonic() - started, peak_mib=peak)


def replay_and_dismiss(dlqd: Daemon) -> None:
    def command(*args: str) -> Any:
        return json.loads(subprocess.check_output([BINARY, "replay", "--server", dlqd.url, "--json", *args]))

    with measured("plan without a limit", dlqd):
        command("cancel", command("--queue", "backlog")["id"])
    with measured("plan for one job", dlqd):
        # The newest job, whose row the ledger's size limit has surely kept.
        assert command("--id", str(JOBS))["plan"]["count"] == 1
    with measured("plan with a limit", dlqd):
        plan = command("--queue", "backlog", "--limit", "1000")
    with measured("replay", dlqd):
        assert command("approve", plan["id"])["progress"]["succeeded"] == 1000
    with measured("dismiss", dlqd):
        run = command("--queue", "backlog", "--dismiss", "--limit", str(JOBS // 10), "--yes")
        assert run["progress"]["sent"] == run["plan"]["count"] > 0


@contextmanager
def measured(work: str, dlqd: Daemon) -> Iterator[None]:
    """Reports the time of the work inside, the engine's longest stall during it, and the peak memory since the start."""
    waits = []
    done = threading.Event()

    def probe() -> None:
        while True:
            asked = time.monotonic()
            with suppress(urllib.error.HTTPError):
                fetch(dlqd.url + PROBE_PATH)
            waits.append(time.monotonic() - asked)
            if done.wait(PROBE_INTERVAL_SECONDS):
                return

    prober = threading.Thread(target=probe, daemon=True)
    prober.start()
    started = time.monotonic()
    try:
        yield
    finally:
        done.set()
        prober.join()
    figures = {"peak_mib": memory_mib(dlqd.process.pid, "VmHWM"), "longest_stall_ms": max(waits) * 1000}
    report(f"bullmq large {work}", jobs=JOBS, seconds=time.monotonic() - started, **figures)

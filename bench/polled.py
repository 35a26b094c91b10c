"""Measures the sources on the polled driver, on real Sidekiq and on real job libraries in PostgreSQL.

sidekiq_flood   time from the first failure of a flood to the webhook, for the dead set and for the retry set
table_flood     the same on the libraries whose tables have an index
sidekiq_scan    `dlqd scan` of a full dead set, against a Ruby script that uses Sidekiq's own API
table_load      the database's processor time for following a River table. JOBS sets its size (5,000,000)
"""

import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

from common import BINARY, ROOT, TOOLS, cpu_seconds, daemon, free_port, report, run_parts, running, wait_until, webhook
from redis_server import PIPES, redis

FIXTURES = ROOT / "tests/fixtures"
LIBRARIES = TOOLS / "job-tables"
NODE_MODULES = [LIBRARIES / "node", TOOLS / "bullmq", TOOLS / "postgres-node"]
NODE_PATH = ":".join(str(folder / "node_modules") for folder in NODE_MODULES)
NODE_APP = [str(LIBRARIES / "bin/node"), str(FIXTURES / "postgres/app.js")]
SIDEKIQ = ["sidekiq", "-q", "jobs", "-c", "4", "-r", str(FIXTURES / "sidekiq/app.rb")]
RIVER = [str(LIBRARIES / "bin/river-app")]
INDEXED_LIBRARIES = {
    "River": RIVER,
    "BullMQ": [*NODE_APP, "bullmq6"],
    "pg-boss 12": [*NODE_APP, "pg-boss12"],
    "Oban": [str(LIBRARIES / "bin/python"), str(FIXTURES / "postgres/app.py"), "oban"],
}
FLOOD_RUNS = 5
FLOOD_JOBS = 500

# It does less than `dlqd scan`: it counts by class and exact error, and neither masks nor groups.
SIDEKIQ_SCAN = """
require "sidekiq/api"
started = Time.now
counts = Hash.new(0)
Sidekiq::DeadSet.new.each { |job| counts[[job.queue, job.display_class, job["error_class"], job["error_message"]]] += 1 }
puts JSON.generate([counts.values.sum, Time.now - started])
"""

# One job in a hundred is dead. They ended over the last day, which is how long River keeps a completed job.
RIVER_ROWS = """
INSERT INTO river_job (state, attempt, max_attempts, queue, kind, args, errors, finalized_at)
SELECT (CASE WHEN n % 100 = 0 THEN 'discarded' ELSE 'completed' END)::river_job_state, 1, 1, 'jobs', 'charge', '{{}}',
  CASE WHEN n % 100 = 0 THEN ARRAY['{{"error": "invoice 7 has no currency"}}'::jsonb] END,
  now() - interval '{span}' * (1 - n::float / {count})
FROM generate_series(1, {count}) AS n
"""


class App:
    """One of the tests' applications. tests/fixtures/postgres/README.md describes them."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.input = process.stdin
        self.output = process.stdout
        assert self.output.readline() == "ready\n"

    def fail(self, job_type: str, count: int) -> float:
        """Makes jobs fail, and returns when the first of them did."""
        jobs = [{"key": str(n), "type": job_type, "error": f"invoice {n} has no currency"} for n in range(count)]
        print(json.dumps(jobs), file=self.input, flush=True)
        self.output.readline()
        first_failure = time.time()
        for _ in range(count - 1):
            self.output.readline()
        return first_failure


@contextmanager
def app(command: Sequence[str], **environment: str) -> Iterator[App]:
    with running(command, env={**os.environ, "NODE_PATH": NODE_PATH, **environment}, **PIPES) as process:
        yield App(process)


def sql(url: str, statement: str) -> str:
    command = [str(TOOLS / "postgres/bin/psql"), "-XqtA", "-v", "ON_ERROR_STOP=1", url, "-c", statement]
    return subprocess.check_output(command, text=True).strip()


@contextmanager
def postgres() -> Iterator[str]:
    """Yields the URL of a new server, without a database."""
    programs = (TOOLS / "postgres/bin").resolve()
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.getuid() == 0 else None
    port = str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        if user:
            subprocess.run(["chown", user, folder], check=True)
        initdb = [str(programs / "initdb"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N", folder]
        subprocess.run(initdb, user=user, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        settings = ["--fsync=off", "--shared_buffers=256MB", "--maintenance_work_mem=256MB", "--max_wal_size=4GB"]
        command = [str(programs / "postgres"), "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", *settings]
        with running(command, user=user, cwd=folder, stderr=subprocess.DEVNULL) as server:
            is_ready = [str(programs / "pg_isready"), "-q", "-h", "127.0.0.1", "-p", port]
            wait_until("PostgreSQL", lambda: subprocess.call(is_ready) == 0)
            yield f"postgres://postgres@127.0.0.1:{port}"
            # Each session has a process group of its own, so only a proper shutdown ends them all.
            subprocess.run(
                [str(programs / "pg_ctl"), "-s", "-D", folder, "-m", "immediate", "stop"],
                user=user,
                cwd=folder,
                check=True,
            )
            server.wait()


def time_to_alert(url: str, worker: App, job_type: str) -> float:
    """Seconds from the first failure of a flood to the webhook, with default settings and no deploy."""
    with webhook() as (hook, calls), daemon(url, "--webhook", hook) as dlqd:
        wait_until("the queue", lambda: dlqd.get("/v1/status")["queues"])
        # The flood must not always begin at the same point between two polls.
        time.sleep(3 + random.random())
        first_failure = worker.fail(job_type, FLOOD_JOBS)
        wait_until("an alert", lambda: calls, patience=30)
        return calls[0][0] - first_failure


def sidekiq_flood() -> None:
    for name, job_type in [("dead set", "charge"), ("retry set", "retried")]:
        delays = []
        for _ in range(FLOOD_RUNS):
            with redis() as server, app(SIDEKIQ, REDIS_URL=server.url) as worker:
                delays.append(time_to_alert(server.url, worker, job_type))
        report(f"flood in Sidekiq's {name}", median_seconds=median(delays), worst_seconds=max(delays))


def table_flood() -> None:
    with postgres() as server:
        for number, (name, command) in enumerate(INDEXED_LIBRARIES.items()):
            delays = []
            for run in range(FLOOD_RUNS):
                database = f"app{number}_{run}"
                sql(server, f"CREATE DATABASE {database}")
                with app([*command, f"{server}/{database}"]) as worker:
                    delays.append(time_to_alert(f"{server}/{database}", worker, "charge"))
            report(f"flood in {name}", median_seconds=median(delays), worst_seconds=max(delays))


def sidekiq_scan() -> None:
    with redis() as server:
        with app(SIDEKIQ, REDIS_URL=server.url, DEAD_MAX_JOBS="10000") as worker:
            worker.fail("charge", 10_100)
        own_times, ruby_times, loop_times = [], [], []
        for _ in range(5):
            started = time.monotonic()
            scan = json.loads(subprocess.check_output([BINARY, "scan", server.url, "--json"]))
            own_times.append(time.monotonic() - started)
            started = time.monotonic()
            output = subprocess.check_output(["ruby", "-e", SIDEKIQ_SCAN], env={**os.environ, "REDIS_URL": server.url})
            ruby_times.append(time.monotonic() - started)
            jobs, loop_seconds = json.loads(output)
            loop_times.append(loop_seconds)
            assert jobs == scan["queues"][0]["dead_letters"] == 9999
        own = median(own_times)
        report(
            "scan of 9,999 dead jobs",
            dlqd_seconds=own,
            sidekiq_api_seconds=median(ruby_times),
            times_faster=median(ruby_times) / own,
            sidekiq_api_without_startup_seconds=median(loop_times),
        )


def table_load() -> None:
    jobs = int(os.environ.get("JOBS", "5000000"))
    seconds = 40
    with postgres() as server:
        url = f"{server}/postgres"
        with app([*RIVER, url]):
            pass
        # Building River's indexes afterwards is quicker than filling them row by row.
        own_indexes = "FROM pg_indexes WHERE tablename = 'river_job' AND indexname <> 'river_job_pkey'"
        create = sql(url, f"SELECT indexdef || ';' {own_indexes}")
        sql(url, sql(url, f"SELECT 'DROP INDEX ' || indexname || ';' {own_indexes}"))
        sql(url, "ALTER TABLE river_job SET UNLOGGED")
        sql(url, RIVER_ROWS.format(count=jobs, span="1 day") + ";" + create)
        sql(url, "VACUUM ANALYZE river_job")
        with daemon(url) as dlqd:
            wait_until("the backlog", lambda: dlqd.metric("dlqd_depth") == jobs // 100, every=0.2)
            backlog_seconds = time.monotonic() - dlqd.started
            time.sleep(4)
            # The oldest of dlqd's sessions is the one that watches. An audit has another, for a moment.
            sessions = "SELECT pid FROM pg_stat_activity WHERE application_name = 'dlqd' ORDER BY backend_start LIMIT 1"
            session = int(sql(url, sessions))
            before = cpu_seconds(session)
            started = time.monotonic()
            for _ in range(seconds):
                sql(url, RIVER_ROWS.format(count=100, span="0"))
                time.sleep(1)
            share = (cpu_seconds(session) - before) / (time.monotonic() - started)
            assert dlqd.metric("dlqd_dead_letters_total") == seconds
        report(
            f"following {jobs:,} River jobs, 1% dead, with 100 more a second",
            percent_of_a_core=100 * share,
            backlog_seconds=backlog_seconds,
        )


if __name__ == "__main__":
    run_parts({part.__name__: part for part in [sidekiq_flood, table_flood, sidekiq_scan, table_load]})

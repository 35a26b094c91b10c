"""How long a scrape of /metrics takes with 10,000 series, beside how long promtool takes to check it."""

import json
import subprocess
import time

from common import cpu_seconds, daemon, fetch, quantile, report

SCRAPES = 200
JOB_TYPES = 10
ERRORS = ["connection refused", "template not found", "card declined"]


def measure(work: str, queues: int, timed: bool) -> None:
    """With times on the dead letters, most series are histogram buckets. Without, each has labels of its own."""
    now = time.time()
    times = {"at": now, "first_failed_at": now - 20, "enqueued_at": now - 30} if timed else {}
    events = [
        {"type": "dead_letter", "queue": f"orders-{queue}-dlq", "job_type": f"send-mail-{job}", "error": error, **times}
        for queue in range(queues)
        for job in range(JOB_TYPES)
        for error in ERRORS
    ]
    with daemon() as dlqd:
        fetch(dlqd.url + "/v1/events", "\n".join(map(json.dumps, events)).encode())
        took, cpu = [], cpu_seconds(dlqd.process.pid)
        for _ in range(SCRAPES):
            began = time.perf_counter()
            scrape = fetch(dlqd.url + "/metrics")
            took.append((time.perf_counter() - began) * 1000)
        cpu = cpu_seconds(dlqd.process.pid) - cpu
    began = time.perf_counter()
    subprocess.run(["promtool", "check", "metrics"], input=scrape, check=True)
    report(
        work,
        series=sum(not line.startswith(b"#") for line in scrape.splitlines()),
        median_ms=quantile(took, 0.5),
        p99_ms=quantile(took, 0.99),
        cpu_ms=cpu / SCRAPES * 1000,
        promtool_check_ms=(time.perf_counter() - began) * 1000,
    )


if __name__ == "__main__":
    measure("scrape of counters", queues=121, timed=False)
    measure("scrape with histograms", queues=24, timed=True)

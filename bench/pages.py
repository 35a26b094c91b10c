"""How long each page and API call takes with a million dead letters in the ledger. The target is 50 ms.

The history spans 30 days, and ends in an incident. The first queue is at the default cap on causes, and one
cause occurs in every queue. An export is left out, since it streams the whole ledger.
"""

import http.client
import itertools
import json
import random
import time
from collections.abc import Iterator

from common import Daemon, daemon, fetch, quantile, report

DEAD_LETTERS = 1_000_000
IN_INCIDENT = 100_000
DAYS = 30
BATCH = 20_000
REPEATS = 7
TARGET_MS = 50
RANGES = ["15m", "1h", "6h", "24h", "7d", "30d"]


def word(number: int) -> str:
    """Letters, because grouping takes digits for values."""
    return "".join("bcdfghklmn"[int(digit)] + "aeiou"[place % 5] for place, digit in enumerate(f"{number:04}"))


def line_start(queue: int, job_type: int, cause: int) -> str:
    """A dead letter's JSON, up to its time."""
    error = f"{word(cause).title()}Error: cannot handle the order"
    stack = f"{error}\n    at {word(cause)} (/app/src/orders.js:41:9)\n    at run (/app/src/worker.js:12:3)"
    fields = {"queue": f"queue-{queue}", "job_type": f"job.{word(job_type)}", "error": error, "stack": stack}
    return json.dumps({"type": "dead_letter", **fields})[:-1]


def history(queues: int, causes: int) -> Iterator[str]:
    chance, now = random.Random(1), time.time()
    starts, weights = [], []
    for queue in range(queues):
        job_types, each = (30, 10) if queue == 0 else (3, 3)
        for job_type, rank in itertools.product(range(job_types), range(each)):
            starts.append(line_start(queue, job_type, chance.randrange(1, causes) if rank else 0))
            weights.append(1 / (1 + queue) / (1 + rank) / job_types)
    usual, length = DEAD_LETTERS - IN_INCIDENT, DAYS * 86400 - 3600
    for index, start in enumerate(chance.choices(starts, weights, k=usual)):
        at = now - length * (1 - index / usual)
        yield f'{start},"at":{at:.3f},"first_failed_at":{at - 20:.3f},"enqueued_at":{at - 30:.3f}}}'
        if index % 500 == 0:
            name = f"queue-{chance.randrange(queues)}"
            yield json.dumps({"type": "deploy", "service": name, "version": f"v{index}", "queues": [name], "at": at})
    yield json.dumps({"type": "deploy", "service": "queue-0", "version": "bad", "queues": ["queue-0"]})
    yield from itertools.repeat(line_start(0, 0, causes) + "}", IN_INCIDENT)


def calls(dlqd: Daemon) -> Iterator[tuple[str, str, str | None]]:
    """Each has a name, a path, and a body if it is a POST."""
    causes = dlqd.get("/v1/causes?limit=100000")["causes"]
    flooding, common = causes[0]["cause"], max(causes, key=lambda cause: len(cause["places"]))["cause"]
    queue = "source=push&queue=queue-0"
    charts = {
        "alert link": f"/queue?{queue}&job_type=job.{word(0)}",
        "queue page": f"/queue?{queue}",
        "cause page": f"/cause?id={flooding}",
        "page of a cause in every queue": f"/cause?id={common}",
        "/v1/inflow of a queue": f"/v1/inflow?{queue}",
        "/v1/inflow of all queues": "/v1/inflow?source=push",
    }
    for (name, path), length in itertools.product(charts.items(), RANGES):
        yield f"{name}, {length}", f"{path}&range={length}", None
    plain = "/ /?find=9&page=2 /causes /replays /silences /metrics /readyz /v1/status /v1/causes /v1/alerts"
    plain += " /v1/alerts/history /v1/deploys /v1/silences /v1/throttles /v1/replays /v1/openapi.json"
    plain += " /alerts /throttles /incidents /letters /letters?queue=queue-7 /letters?search=order /audit-trail"
    plain += " /v1/incidents /v1/letters /v1/letters?queue=queue-7 /v1/audit-trail /v1/digest /v1/throttles/history"
    yield from ((path, path, None) for path in plain.split())
    incident_id = dlqd.get("/v1/incidents")["incidents"][0]["id"]
    yield "incident page", f"/incident?id={incident_id}", None
    yield "/v1/incidents/{id}", f"/v1/incidents/{incident_id}", None
    yield "/v1/incidents/{id}/markdown", f"/v1/incidents/{incident_id}/markdown", None
    yield "/v1/letters/breakdown", f"/v1/letters/breakdown?cause={flooding}", None
    yield "page of a dead letter", "/letter?id=dl_500000", None
    yield "/v1/letters/{id}", "/v1/letters/dl_500000", None
    yield "POST /v1/incidents/{id}/notes", f"/v1/incidents/{incident_id}/notes", json.dumps({"text": "Rolled back."})
    yield "POST /v1/throttles", "/v1/throttles", json.dumps({"queue": "queue-1", "admit": 0.5, "duration": "1h"})
    yield "queue page with every cause", f"/queue?{queue}&all=true", None
    yield "/v1/causes/{id}", f"/v1/causes/{common}", None
    yield "POST /v1/events", "/v1/events", line_start(1, 0, 0) + "}"
    yield "POST /v1/silences", "/v1/silences", json.dumps({"queue": "queue-1", "duration": "1h"})
    yield "POST /v1/causes/{id}/resolve", f"/v1/causes/{common}/resolve", ""


def measure(queues: int, causes: int) -> None:
    work = f"pages, {queues} queues and {causes} causes"
    with daemon() as dlqd:
        lines = history(queues, causes)
        while batch := list(itertools.islice(lines, BATCH)):
            fetch(dlqd.url + "/v1/events", "\n".join(batch).encode())
        assert dlqd.metric("dlqd_dead_letters_total") == DEAD_LETTERS
        connection = http.client.HTTPConnection(dlqd.url.removeprefix("http://"))
        medians = []
        for name, path, body in calls(dlqd):
            times = []
            for _ in range(REPEATS):
                began = time.perf_counter()
                connection.request("GET" if body is None else "POST", path, body and body.encode())
                reply = connection.getresponse()
                size = len(reply.read())
                times.append((time.perf_counter() - began) * 1000)
                assert reply.status < 300, f"{path} answered {reply.status}"
            medians.append(quantile(times, 0.5))
            report(f"{work}: {name}", median_ms=medians[-1], worst_ms=max(times), kib=size // 1024)
        slow = sum(median > TARGET_MS for median in medians)
        report(work, calls=len(medians), over_target=slow, slowest_median_ms=max(medians))


if __name__ == "__main__":
    measure(queues=100, causes=200)
    measure(queues=1000, causes=2000)

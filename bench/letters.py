"""Measures the rows of single dead letters. Name the parts to run, or none for both.

rows   pushes ten million dead letters with kept fields, and then times lookups and the first pages of lists
order  finds one order among 200,000 failed BullMQ jobs, beside paging through getFailed

Set DLQD_BENCH_SCALE to a number such as 0.1 for a smaller run.
"""

import http.client
import json
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlencode

from common import Daemon, daemon, memory_mib, quantile, report, run_parts, wait_until
from redis_server import redis

SCALE = float(os.environ.get("DLQD_BENCH_SCALE", "1"))
BATCH = 2000
WORDS = ["invoice", "address", "coupon", "tenant", "currency", "locale", "parcel", "contract", "avatar", "receipt"]
# The first batch alone has this error, so its rows are the oldest.
RARE_ERROR = "the warehouse is flooded"


def template(seed: int) -> bytes:
    """One batch with 10 queues and 50 causes. BATCH_ID stands for its number, so that every id and order differs."""
    chance = random.Random(seed)
    lines = []
    for index in range(BATCH):
        cause = chance.randrange(50)
        order = f"BATCH_ID{index:04}"
        event = {
            "type": "dead_letter",
            "queue": f"queue-{chance.randrange(10)}",
            "job_type": f"job.{WORDS[cause % 5]}",
            "id": f"job-{order}",
            "error": f"{WORDS[cause % 10]} {order} has no {WORDS[cause // 10]}",
            "keep": {"order": f"ORD-{order}", "customer": f"user{chance.randrange(20_000)}@example.org"},
        }
        lines.append(json.dumps(event))
    return "\n".join(lines).encode()


def call(connection: http.client.HTTPConnection, path: str, body: bytes | None = None) -> Any:
    connection.request("POST" if body else "GET", path, body)
    reply = connection.getresponse()
    answer = json.load(reply)
    assert reply.status == 200, answer
    return answer


def connect(dlqd: Daemon) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(dlqd.url.removeprefix("http://"))


def push(dlqd: Daemon, batches: int) -> float:
    """Sends the batches over two connections, and returns events a second."""
    templates = [template(seed) for seed in range(10)]

    def send(first: int) -> None:
        connection = connect(dlqd)
        for number in range(1 + first, 1 + batches, 2):
            reply = call(connection, "/v1/events", templates[number % 10].replace(b"BATCH_ID", b"%d" % number))
            assert reply["accepted"] == BATCH, reply

    began = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(2)))
    return batches * BATCH / (time.monotonic() - began)


def time_query(dlqd: Daemon, name: str, query: Callable[[], dict[str, str]], rows: range) -> float:
    """Times 20 first pages over HTTP, each of which must have a number of rows in `rows`. Returns the median."""
    connection = connect(dlqd)
    times = []
    for _ in range(20):
        path = "/v1/letters?" + urlencode(query())
        began = time.monotonic()
        page = call(connection, path)
        times.append((time.monotonic() - began) * 1000)
        assert len(page["letters"]) in rows, (path, len(page["letters"]))
    report(f"  {name}", median_ms=quantile(times, 0.5), slowest_ms=max(times))
    return quantile(times, 0.5)


def rows() -> None:
    batches = int(10_000_000 * SCALE) // BATCH
    chance = random.Random(1)
    with daemon(config="ledger.max_size_mib = 8192") as dlqd:
        connection = connect(dlqd)
        rare = {"type": "dead_letter", "queue": "rare", "id": "first", "error": RARE_ERROR}
        call(connection, "/v1/events", json.dumps(rare).encode())
        outcome = {"type": "replay", "queue": "rare", "id": "first", "outcome": "succeeded"}
        call(connection, "/v1/events", json.dumps(outcome).encode())
        rate = push(dlqd, batches)
        connection = connect(dlqd)
        total = call(connection, "/v1/letters?limit=1")["total"]
        assert total == batches * BATCH + 1, total
        ledger_bytes = dlqd.metric("dlqd_ledger_size_bytes")
        peak = memory_mib(dlqd.process.pid, "VmHWM")
        report(f"push {total} rows", per_second=round(rate), bytes_per_row=ledger_bytes / total, peak_mib=peak)

        def order() -> str:
            return f"{chance.randint(1, batches)}{chance.randrange(BATCH):04}"

        newest = call(connection, "/v1/letters?limit=1")["letters"][0]
        oldest = call(connection, "/v1/letters?id=first")["letters"][0]
        early = call(connection, "/v1/letters?id=job-100000")["letters"][0]
        customer = json.loads(template(1).splitlines()[0])["keep"]["customer"]
        one = range(1, 2)
        full = range(50, 51)
        time_query(dlqd, "by the id of a row", lambda: {"id": f"dl_{chance.randrange(total)}"}, one)
        time_query(dlqd, "by the id of a job", lambda: {"id": f"job-{order()}"}, one)
        time_query(dlqd, "by a kept value", lambda: {"where": f"order=ORD-{order()}"}, one)
        time_query(dlqd, "search for a kept value", lambda: {"search": f"ORD-{order()}"}, one)
        lists = {
            "by a real email address": ({"where": f"customer={customer}"}, range(1, 51)),
            "all": ({}, full),
            "one cause": ({"cause": newest["cause"]}, full),
            "a pattern of queues and a job type": ({"queue": "queue-?", "job_type": "job.coupon"}, full),
            "a cause in the oldest row only": ({"cause": oldest["cause"]}, one),
            "a status in the oldest row only": ({"status": "replayed"}, one),
            "an early period": ({"until": early["died_at"]}, full),
            "common words": ({"search": "parcel has no coupon"}, full),
            "words in the oldest row only": ({"search": RARE_ERROR}, one),
            "common words that never meet": ({"search": "parcel avatar"}, range(1)),
        }
        for name, (query, expected) in lists.items():
            time_query(dlqd, name, partial(dict, query), expected)
        began = time.monotonic()
        affected = call(connect(dlqd), f"/v1/letters/breakdown?by=customer&cause={newest['cause']}")
        report("  who was affected by one cause", rows=affected["total"], seconds=time.monotonic() - began)


def order() -> None:
    """The order is in the middle of the failed set, so getFailed reads half of it."""
    jobs = int(200_000 * SCALE)
    with redis() as server:
        server.run("fail", jobs)
        paging = server.run("findOrder", jobs // 2, 500)["seconds"]
        report("find an order by paging getFailed", seconds=paging)
        whole = server.cost(lambda: server.run("getFailed", 500))["seconds"]
        config = f"[sources.main]\nurl = '{server.url}'\nkeep = {{ order = 'orderId' }}"
        with daemon(config=config) as dlqd:
            wait_until("the backlog", lambda: dlqd.get("/v1/letters?limit=1")["total"] == jobs, every=0.05)
            seconds = time.monotonic() - dlqd.started
            report("first start with a kept field", seconds=seconds, getFailed_s=whole, times_faster=whole / seconds)
            millis = time_query(dlqd, "find it with dlqd", lambda: {"where": f"order={jobs // 2}"}, range(1, 2))
            report("  against paging", times_faster=round(paging * 1000 / millis))


if __name__ == "__main__":
    run_parts({"rows": rows, "order": order})

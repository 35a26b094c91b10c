"""The client against a stand-in for dlqd on loopback. tests/it/throttle runs it with the real one and real brokers."""

import asyncio
import json
import math
import os
import pickle
import threading
import time
import unittest
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from dlqd_client import Client, Job, ThrottledError, Wait

CHARGE = Job("jobs", "charge")
PAUSE = {"source": "main", "queue": "jobs", "job_type": "charge", "admit": 0, "ttl_seconds": 600, "reason": "it fails"}
REFUSE = Wait(0, "raise")


def wait_until(done: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.01)


class FakeDaemon(ThreadingHTTPServer):
    """Answers every poll at once with `throttles`, and keeps what is posted to it."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.throttles: list[dict[str, Any]] = [PAUSE]
        self.status = 200
        self.posted: list[dict[str, Any]] = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def published(self) -> int:
        return sum(line.get("count", 0) for line in self.posted)

    def held(self, outcome: str) -> int:
        return sum(entry[outcome] for line in self.posted for entry in line.get("throttles", []))


class Handler(BaseHTTPRequestHandler):
    server: FakeDaemon

    def do_GET(self) -> None:
        self.send_response(self.server.status)
        self.send_header("dlqd-revision", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"throttles": self.server.throttles}).encode())

    def do_POST(self) -> None:
        lines = self.rfile.read(int(self.headers["content-length"])).splitlines()
        if self.server.status == 200:
            self.server.posted.extend(map(json.loads, lines))
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass


class ClientTest(unittest.TestCase):
    def setUp(self) -> None:
        self.daemon = FakeDaemon()
        self.addCleanup(self.daemon.server_close)
        self.addCleanup(self.daemon.shutdown)
        self.client = Client(f"127.0.0.1:{self.daemon.server_port}")
        self.addCleanup(self.client.close)
        wait_until(self.client.leases)

    def test_a_held_job_is_published_by_default_and_each_outcome_is_reported_once(self) -> None:
        def publish(number: int) -> str:
            return f"published {number}"

        def park(number: int) -> str:
            return f"parked {number}"

        self.assertEqual(self.client.guard(publish, CHARGE)(1), "published 1")
        self.assertEqual(self.client.guard(publish, CHARGE, park=park)(2), "parked 2")
        self.assertEqual(self.client.guard(publish, Job("jobs", "email"), park=park)(3), "published 3")
        with self.assertRaisesRegex(ThrottledError, "charge in jobs is throttled: it fails") as raised:
            self.client.admit(CHARGE, REFUSE)
        self.assertEqual(pickle.loads(pickle.dumps(raised.exception)).lease, raised.exception.lease)
        wait_until(lambda: self.daemon.held("refused") and self.daemon.published() >= 2)
        self.assertEqual([self.daemon.held(outcome) for outcome in ("delayed", "parked", "refused")], [1, 1, 1])
        self.assertEqual(self.daemon.published(), 2)

    def test_a_job_whose_parking_function_fails_is_published(self) -> None:
        def park() -> str:
            raise OSError("the disk is full")

        with self.assertLogs("dlqd_client"):
            self.assertEqual(self.client.guard(lambda: "published", CHARGE, park=park)(), "published")

    def test_a_waiting_coroutine_does_not_block_others_and_goes_on_when_the_throttle_lifts(self) -> None:
        async def play() -> None:
            waiting = asyncio.create_task(self.client.admit_async(CHARGE, Wait(math.inf)))
            await self.client.admit_async(Job("jobs", "email"))
            parking = self.client.guard_async(
                lambda: asyncio.sleep(0, "sent"), CHARGE, park=lambda: asyncio.sleep(0, "parked")
            )
            self.assertEqual(await parking(), "parked")
            self.assertFalse(waiting.done())
            self.daemon.throttles = []
            await waiting

        asyncio.run(play())

    def test_a_forked_process_follows_the_leases_and_reports_as_a_producer_of_its_own(self) -> None:
        self.assertRaises(ThrottledError, self.client.admit, CHARGE, REFUSE)
        child = os.fork()
        if child == 0:
            try:
                # The parent's last answer does not hold this lease.
                wait_until(lambda: any(lease.job_type == "email" for lease in self.client.leases()))
                self.assertRaises(ThrottledError, self.client.admit, Job("jobs", "email"), REFUSE)
                self.client.close()
                os._exit(0)
            finally:
                os._exit(1)
        self.daemon.throttles = [PAUSE | {"job_type": "email"}]
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        wait_until(lambda: len({line["producer"] for line in self.daemon.posted}) == 2)
        self.assertEqual(self.daemon.held("refused"), 2)

    def test_when_dlqd_fails_its_lease_runs_out_and_reports_follow_later(self) -> None:
        self.daemon.throttles = [PAUSE | {"ttl_seconds": 2}]
        wait_until(lambda: any(lease.ttl_seconds == 2 for lease in self.client.leases()))
        with self.assertLogs("dlqd_client") as logs:
            self.daemon.status = 503
            self.client.admit(Job("jobs", "email"))
            self.client.admit(CHARGE, Wait(math.inf))
        self.assertEqual(len(logs.records), 1)
        self.daemon.status = 200
        wait_until(lambda: self.daemon.published() == 2)

    def test_a_wrong_option_is_named_at_once(self) -> None:
        self.assertRaisesRegex(ValueError, "url must", Client, "redis://127.0.0.1")
        self.assertRaisesRegex(ValueError, "seconds must", Wait, -1)
        self.assertRaisesRegex(ValueError, "then must", Wait, 1, "drop")

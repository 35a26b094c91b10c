"""Runs the cases of clients/vectors.json, which the Node and JVM clients run too, and the gates on a virtual clock."""

import json
import unittest
from pathlib import Path
from typing import Any

from dlqd_client import Job, Lease
from dlqd_client._counts import HeldJobs, Throughput
from dlqd_client._gates import Gates
from dlqd_client._leases import parse_leases

VECTORS = json.loads((Path(__file__).parents[2] / "vectors.json").read_text(encoding="utf-8"))


def leases_of(changes: list[dict[str, Any]]) -> list[Lease]:
    return parse_leases(json.dumps({"throttles": [VECTORS["lease_defaults"] | change for change in changes]}))


class Vectors(unittest.TestCase):
    def test_decisions(self) -> None:
        for case in VECTORS["decisions"]:
            with self.subTest(case["name"]):
                self.check_decisions(case)

    def check_decisions(self, case: dict[str, Any]) -> None:
        gates = Gates(lambda _: 0, lambda: 0)
        held_jobs = HeldJobs()
        for step in case["steps"]:
            now = step["at_ms"] / 1000
            if "leases" in step:
                gates.update(leases_of(step["leases"]), now)
                continue
            job = Job(**step["job"])
            held_jobs.use_queue(job.queue)
            held = [lease for _ in range(step["times"]) if (lease := gates.offer(job, now))]
            for lease in held:
                held_jobs.count(lease.scope, "refused")
            self.assertEqual(step["times"] - len(held), step["passed"], step)
        if "report" in case:
            self.assertEqual(held_jobs.take(gates.leases(now), now), case["report"])

    def test_only_a_list_of_leases_is_accepted_as_an_answer(self) -> None:
        for case in VECTORS["answers"]:
            with self.subTest(case["body"]):
                if case["leases"] is None:
                    self.assertRaises(ValueError, parse_leases, case["body"])
                else:
                    self.assertEqual(len(parse_leases(case["body"])), case["leases"])

    def test_a_loop_that_waits_for_each_job_goes_on_at_the_share_of_its_former_pace(self) -> None:
        gates = Gates(lambda _: 200)
        gates.update(leases_of([{"admit": 0.1, "ttl_seconds": 600}]), 0)
        job = Job("jobs", "charge")
        now = 0.0
        published = 0
        while now < 60:
            held_by = gates.offer(job, now)
            while held_by:
                now += 0.02
                held_by = gates.retry(job, now)
            published += 1
        self.assertAlmostEqual(published, 0.1 * 200 * 60, delta=20)

    def test_counts_stay_exact_and_bounded_with_endless_job_types(self) -> None:
        throughput = Throughput(0)
        for number in range(5000):
            throughput.add(Job("jobs", f"job-{number}"))
        events = throughput.take(1)
        self.assertEqual((len(events), sum(event["count"] for event in events)), (1001, 5000))

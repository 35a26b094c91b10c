"""What a throttle gains and costs in a bad deploy, under real producers at 200 jobs a second and default settings.

Every part accounts for each job: it succeeded, died, was refused or was lost.

  short    a bad deploy of 2 minutes on BullMQ, guarded beside unguarded (about 4 minutes)
  long     the same for 20 minutes (about 28 minutes)
  relapse  the fault returns while deferred jobs are being released (about 3 minutes)
  killed   the producer, dlqd or both are killed in the middle (about 7 minutes)
  kafka    a bad deploy of 2 minutes on Kafka, for each way to hold a job back (about 4 minutes)
"""

import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from common import BINARY, ROOT, TOOLS, Daemon, daemon, memory_mib, report, run_parts, running, wait_until
from kafka import kafka
from redis_server import redis

FIXTURES = ROOT / "tests/fixtures/throttle"
# The healthy traffic before the bad deploy.
WARM_UP_SECONDS = 15
LONGEST_DRAIN_SECONDS = 1800


class Program:
    """A fixture that answers each line of input with its counts."""

    def __init__(self, stack: ExitStack, command: Sequence[object]) -> None:
        words = [str(word) for word in command]
        self.process = stack.enter_context(running(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def tell(self, command: str = "count") -> Any:
        assert self.process.stdin and self.process.stdout
        print(command, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def announce_deploy(dlqd: Daemon) -> None:
    version = str(time.time_ns())
    subprocess.run([BINARY, "deploy", "shop", version, "--server", dlqd.url], check=True, capture_output=True)


def is_throttled(dlqd: Daemon) -> bool:
    return bool(dlqd.get("/v1/throttles/all")["throttles"])


class Shop:
    """A Redis server with dlqd, a BullMQ worker and a producer, each in a process of its own."""

    def __init__(self, stack: ExitStack, guarded: bool) -> None:
        self.stack = stack
        self.guarded = guarded
        self.redis = stack.enter_context(redis())
        self.dlqd = stack.enter_context(daemon(self.redis.url))
        self.worker = self.start("worker")
        self.producer = self.start("producer")
        self.refused_by_killed_producers = 0

    def start(self, role: str) -> Program:
        bullmq = TOOLS / "bullmq/node_modules/bullmq5"
        url = [self.dlqd.url] if self.guarded else []
        return Program(self.stack, ["node", FIXTURES / "bench.js", role, bullmq, self.redis.port, *url])

    def deploy(self, command: str) -> None:
        if self.dlqd.process.poll() is None:
            announce_deploy(self.dlqd)
        self.worker.tell(command)

    def kill_producer(self) -> None:
        self.refused_by_killed_producers += self.producer.tell()["refused"]
        self.producer.process.kill()
        self.producer.process.wait()

    def deferred(self) -> int:
        return int(self.redis.call("ZCARD", "bull:billing:delayed"))

    def is_empty(self) -> bool:
        lists = (self.redis.call("LLEN", f"bull:billing:{state}") for state in ("wait", "active"))
        return self.deferred() == 0 and not any(lists)

    def account(self) -> dict[str, Any]:
        """Stops the traffic and lets the queue run empty. BullMQ's id counter says how many jobs it accepted."""
        has_producer = self.producer.process.poll() is None
        if has_producer:
            self.producer.tell("stop")
        wait_until("the queue to run empty", self.is_empty, patience=LONGEST_DRAIN_SECONDS, every=1)
        time.sleep(2)
        worker = self.worker.tell()
        figures = {
            "succeeded": worker["succeeded"],
            "dead": worker["dead"],
            "refused": self.refused_by_killed_producers,
        }
        if has_producer:
            producer = self.producer.tell()
            figures["refused"] += producer["refused"]
            figures["other_jobs_held"] = producer["otherJobsHeld"]
        figures["lost"] = int(self.redis.call("GET", "bull:billing:id")) - worker["finished"]
        figures["ran_twice"] = worker["ranTwice"]
        return figures


@contextmanager
def shop(guarded: bool = True) -> Iterator[Shop]:
    with ExitStack() as stack:
        yield Shop(stack, guarded)


def bad_deploy(minutes: int) -> None:
    name = f"{minutes} minutes"
    with shop(guarded=False) as unguarded, shop() as guarded:
        shops = {"unguarded": unguarded, "guarded": guarded}
        time.sleep(WARM_UP_SECONDS)
        for each in shops.values():
            each.producer.tell("time")
            each.deploy("break")
        time.sleep(60 * minutes)
        for each in shops.values():
            each.deploy("fix")
        fixed_at = time.monotonic()
        timings = {label: each.producer.tell("time") for label, each in shops.items()}
        deferred = guarded.deferred()
        producer_mib = {label: memory_mib(each.producer.process.pid) for label, each in shops.items()}

        # The unguarded workers get as many jobs as they can take meanwhile, which shows the fastest possible release.
        wait_until("the throttle to lift", lambda: not is_throttled(guarded.dlqd), every=0.2)
        lifted_at = time.monotonic()
        unguarded.producer.tell("saturate")
        before = {label: each.worker.tell()["finished"] for label, each in shops.items()}
        wait_until("the release", lambda: guarded.deferred() == 0, patience=LONGEST_DRAIN_SECONDS, every=0.5)
        release_seconds = time.monotonic() - lifted_at
        rates = {
            label: (each.worker.tell()["finished"] - before[label]) / release_seconds for label, each in shops.items()
        }
        release_p99_ms = guarded.producer.tell()["addP99Ms"]

        for each in shops.values():
            each.producer.tell("stop")
        accounts = {label: each.account() for label, each in shops.items()}
        for label, each in shops.items():
            report(
                f"{name}, {label}",
                offered=each.producer.tell()["offered"]["charge"],
                **accounts[label],
                add_p50_ms=timings[label]["addP50Ms"],
                add_p99_ms=timings[label]["addP99Ms"],
                producer_mib=producer_mib[label],
            )
        report(
            f"{name}, release",
            deferred=deferred,
            reported_as_deferred=int(guarded.dlqd.metric("dlqd_throttle_jobs_total")),
            lifted_after_s=lifted_at - fixed_at,
            release_s=release_seconds,
            jobs_per_s=rates["guarded"],
            saturated_workers_per_s=rates["unguarded"],
            add_p99_ms=release_p99_ms,
        )
        report(f"{name}, gain", fewer_dead_letters=1 - accounts["guarded"]["dead"] / accounts["unguarded"]["dead"])


def relapse() -> None:
    with shop() as guarded:
        time.sleep(WARM_UP_SECONDS)
        guarded.deploy("break")
        time.sleep(60)
        guarded.deploy("fix")
        half = guarded.deferred() / 2
        wait_until("half of the release", lambda: guarded.deferred() < half, every=0.1)
        dead_before = guarded.worker.tell("break")["dead"]
        deferred = guarded.deferred()
        time.sleep(15)
        died = guarded.worker.tell()["dead"] - dead_before
        guarded.deploy("fix")
        wait_until("the release", lambda: guarded.deferred() == 0, patience=LONGEST_DRAIN_SECONDS, every=0.5)
        report("relapse", deferred_at_relapse=deferred, died_in_relapse=died, **guarded.account())


def kill_in_the_middle(victim: str) -> None:
    """The kill comes 30 s into the bad deploy, and the fix 45 s after the kill."""
    with shop() as guarded:
        time.sleep(WARM_UP_SECONDS)
        guarded.deploy("break")
        time.sleep(30)
        deferred = guarded.deferred()
        killed_at = time.time()
        if "producer" in victim:
            guarded.kill_producer()
        if "dlqd" in victim:
            guarded.dlqd.process.kill()
        if "replaced" in victim:
            guarded.producer = guarded.start("producer")
        time.sleep(45)
        guarded.deploy("fix")
        time.sleep(15)
        figures = guarded.account()
        last_job_after_s = guarded.worker.tell()["lastFinishedAt"] - killed_at
        report(f"killed {victim}", deferred_at_kill=deferred, **figures, last_job_after_s=last_job_after_s)


def killed() -> None:
    victims = ["producer", "dlqd", "producer and dlqd", "producer, which is replaced"]
    with ThreadPoolExecutor(len(victims)) as pool:
        list(pool.map(kill_in_the_middle, victims))


def on_kafka() -> None:
    """Each producer has a topic of its own. kafka_shop.py says how each one publishes."""
    styles = ["unguarded", "loop", "requests", "parking"]
    python = TOOLS / "python-client/bin/python"
    with ExitStack() as stack:
        address, _ = stack.enter_context(kafka())
        subprocess.run([python, FIXTURES / "kafka_shop.py", address, "create", *styles], check=True)
        dlqd = stack.enter_context(daemon(f"kafka://{address}"))
        shops = {
            style: Program(stack, [python, FIXTURES / "kafka_shop.py", address, style, dlqd.url]) for style in styles
        }

        def deploy(command: str) -> None:
            announce_deploy(dlqd)
            for each in shops.values():
                each.tell(command)

        def is_settled() -> bool:
            counts = [each.tell() for each in shops.values()]
            return all(count["offered"] == count["succeeded"] + count["dead"] + count["refused"] for count in counts)

        time.sleep(2 * WARM_UP_SECONDS)
        deploy("break")
        time.sleep(120)
        deploy("fix")
        wait_until("the throttles to lift", lambda: not is_throttled(dlqd), every=0.5)
        for each in shops.values():
            each.tell("stop")
        wait_until("every job to be accounted for", is_settled, every=1)
        unguarded_dead = shops["unguarded"].tell()["dead"]
        for style, each in shops.items():
            counts = each.tell()
            report(f"kafka, {style}", **counts, fewer_dead_letters=1 - counts["dead"] / unguarded_dead)


if __name__ == "__main__":
    run_parts(
        {
            "short": lambda: bad_deploy(2),
            "long": lambda: bad_deploy(20),
            "relapse": relapse,
            "killed": killed,
            "kafka": on_kafka,
        }
    )

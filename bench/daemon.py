"""The daemon alone: pushed events, memory, restart, commands, the ledger's size limit, and stalls of the engine.

Set DLQD_BENCH_SCALE to a number such as 0.1 for a smaller run.
"""

import http.client
import json
import os
import random
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from common import BINARY, Daemon, daemon, fetch, memory_mib, quantile, report, run_parts, wait_until

BATCH = 2000
WORDS = ["invoice", "address", "coupon", "tenant", "currency", "locale", "parcel", "contract", "avatar", "receipt"]
STACK = "".join(f"\n    at step{n} (/srv/app/src/jobs/handlers/pipeline/stage{n}.js:{n + 10}:17)" for n in range(36))


def template(queues: int, with_stack: bool, seed: int) -> bytes:
    """One batch with 50 causes. BATCH_ID stands for its number, so that every id differs."""
    chance, lines = random.Random(seed), []
    for index in range(BATCH):
        queue = chance.randrange(queues)
        # With many queues, each has five of the causes.
        cause = chance.randrange(50) if queues <= 10 else (queue + chance.randrange(5)) % 50
        error = f"{WORDS[cause % 10]} {chance.randrange(10**6)} has no {WORDS[cause // 10]}"
        event = {"type": "dead_letter", "queue": f"queue-{queue}", "job_type": f"job.{WORDS[cause % 5]}"}
        event |= {"id": f"BATCH_ID-{index}", "error": error}
        lines.append(json.dumps(event | ({"stack": f"Error: {error}{STACK}"} if with_stack else {})))
    return "\n".join(lines).encode()


def push(
    running: Daemon, events: int, queues: int, with_stack: bool, after: Callable[[], None] = lambda: None
) -> float:
    """Sends the events over two connections, and returns events a second."""
    templates = [template(queues, with_stack, seed) for seed in range(10)]

    def send(first: int) -> None:
        connection = http.client.HTTPConnection(running.url.removeprefix("http://"))
        for number in range(first, events // BATCH, 2):
            connection.request("POST", "/v1/events", templates[number % 10].replace(b"BATCH_ID", b"%d" % number))
            reply = json.load(connection.getresponse())
            assert reply["accepted"] == BATCH and reply["durable"], reply
            after()

    began = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(2)))
    return events / (time.monotonic() - began)


def fsync_ms(folder: Path) -> float:
    """The physical limit of one durable acknowledgement."""
    times = []
    with (folder / "probe").open("wb", buffering=0) as file:
        for _ in range(200):
            began = time.monotonic()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.monotonic() - began)
    return quantile(times, 0.5) * 1000


def single_event_ms(running: Daemon) -> float:
    connection, times = http.client.HTTPConnection(running.url.removeprefix("http://")), []
    for _ in range(200):
        began = time.monotonic()
        connection.request("POST", "/v1/events", b'{"type":"dead_letter","queue":"queue-0","error":"no card"}')
        connection.getresponse().read()
        times.append(time.monotonic() - began)
    return quantile(times, 0.5) * 1000


def command_ms(running: Daemon, *args: str) -> float:
    began = time.monotonic()
    subprocess.run([BINARY, *args, "--server", running.url], check=True, stdout=subprocess.DEVNULL)
    return (time.monotonic() - began) * 1000


def fill(events: int, queues: int, with_stack: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, work = (
            Path(scratch),
            f"{events} events, {queues} queues, {'2.5 KB stacks' if with_stack else 'no stacks'}",
        )
        with daemon(folder=folder) as running:
            rate = push(running, events, queues, with_stack)
            assert running.metric("dlqd_dead_letters_total") == events
            pid, ledger = running.process.pid, running.metric("dlqd_ledger_size_bytes") / 2**20
            report(f"push {work}", per_second=round(rate), peak_mib=memory_mib(pid, "VmHWM"), ledger_mib=ledger)
            report("  one event", ms=single_event_ms(running), fsync_ms=fsync_ms(folder))
            commands = [["status"], ["causes"], ["deploy", "shop", "v1"], ["throttle"], ["silence"], ["export"]]
            report("  commands, ms", **{args[0]: command_ms(running, *args) for args in commands})
        with daemon(folder=folder) as running:
            ready = time.monotonic() - running.started
            report("  restart after kill -9", ready_s=ready, mib=memory_mib(running.process.pid))


def storm(events: int, limit_mib: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, config, sizes = Path(scratch), f"ledger.max_size_mib = {limit_mib}", []

        def measure() -> None:
            sizes.append(sum(file.stat().st_size for file in (folder / "data").iterdir()))

        with daemon(config=config, folder=folder) as running:
            rate = push(running, events, 10, False, measure)
            peak, counted = memory_mib(running.process.pid, "VmHWM"), running.metric("dlqd_dead_letters_total")
        assert counted == events and max(sizes) <= limit_mib * 2**20
        with daemon(config=config, folder=folder) as running:
            ready = time.monotonic() - running.started
            assert running.metric("dlqd_dead_letters_total") == events
        figures = {"per_second": round(rate), "largest_folder_mib": max(sizes) / 2**20, "peak_mib": peak}
        report(f"storm of {events} under a limit of {limit_mib} MiB", **figures, restart_s=ready)


@contextmanager
def probing(running: Daemon, work: str) -> Iterator[None]:
    """Asks the engine a small question every 10 ms, and reports how long the answers took."""
    times: list[float] = []
    done = threading.Event()

    def probe() -> None:
        while not done.wait(0.01):
            asked = time.monotonic()
            running.get("/v1/silences")
            times.append(time.monotonic() - asked)

    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        prober = pool.submit(probe)
        try:
            yield
        finally:
            done.set()
        prober.result()
    seconds = time.monotonic() - began
    report(work, seconds=seconds, p99_stall_ms=quantile(times, 0.99) * 1000, longest_stall_ms=max(times) * 1000)


def shrink(from_mib: int, to_mib: int) -> None:
    """Fills a ledger to its limit, then lowers the limit with a reload while probing the engine."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def folder_mib() -> float:
            return sum(file.stat().st_size for file in (folder / "data").iterdir()) / 2**20

        with daemon(config=f"ledger.max_size_mib = {from_mib}", folder=folder) as running:
            # Long errors fill the ledger with fewer events. Without ids, the same batch counts each time.
            event = {"type": "dead_letter", "queue": "billing", "error": "the gateway is broken " * 20}
            batch = "\n".join([json.dumps(event)] * BATCH).encode()
            while folder_mib() < from_mib - 16:
                fetch(running.url + "/v1/events", batch)
            (folder / "dlqd.toml").write_text(f"ledger.max_size_mib = {to_mib}")
            with probing(running, f"shrink a ledger from {folder_mib():.0f} MiB to under {to_mib}"):
                running.process.send_signal(signal.SIGHUP)
                wait_until("the ledger to shrink", lambda: folder_mib() <= to_mib)


def checkpoints(events: int, queues: int) -> None:
    """Probes the engine during a push that spans several checkpoints. Each queue has ten of the detector's series."""
    with daemon() as running, probing(running, f"checkpoints during {events} events on {queues} queues"):
        push(running, events, queues, with_stack=False)


def main() -> None:
    scale = float(os.environ.get("DLQD_BENCH_SCALE", "1"))
    million = int(scale * 250) * 2 * BATCH
    run_parts(
        {
            "push": lambda: fill(million, 10, with_stack=False),
            "queues": lambda: fill(million, 1000, with_stack=False),
            "stacks": lambda: fill(million // 5, 10, with_stack=True),
            "storm": lambda: storm(10 * million, 128),
            "shrink": lambda: shrink(max(64, int(scale * 1024)), max(16, int(scale * 128))),
            "checkpoints": lambda: checkpoints(million, 3000),
        }
    )


if __name__ == "__main__":
    main()

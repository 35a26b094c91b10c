"""Kafka: catching up on a backlog beside kcat's raw read, and the time from the start of a flood to the webhook."""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from subprocess import DEVNULL, PIPE

from common import (
    TOOLS,
    Daemon,
    cpu_seconds,
    daemon,
    free_port,
    memory_mib,
    quantile,
    report,
    running,
    wait_until,
    webhook,
)

# The tests' options stop at the first compiler tier, which would slow the broker and flatter dlqd.
JAVA = ["java", f"@{TOOLS}/kafka/options", "-XX:TieredStopAtLevel=4"]
BACKLOG = "orders-dlt"
PARTITIONS = 6
FLOOD = 200

# Gives a line to tests/fixtures/kafka/Load.java, and returns when it began to obey, in epoch seconds.
Load = Callable[[str], float]


@contextmanager
def kafka(codec: str) -> Iterator[tuple[str, Load]]:
    port = free_port()
    address = f"127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*JAVA, "Broker", folder, str(port), str(free_port())], stdout=DEVNULL, stderr=DEVNULL),
    ):
        probe = ["kcat", "-L", "-b", address]
        wait_until("Kafka", lambda: subprocess.run(probe, capture_output=True, check=False).returncode == 0, every=0.5)
        with running([*JAVA, "Load", address, codec], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as writer:

            def load(line: str) -> float:
                assert writer.stdin and writer.stdout
                print(line, file=writer.stdin, flush=True)
                return int(writer.stdout.readline()) / 1000

            yield address, load


def kcat_seconds(address: str, records: int, *properties: str) -> float:
    """kcat prints a newline for each record, and does not parse the headers."""
    began = time.monotonic()
    command = [
        "kcat",
        "-C",
        "-e",
        "-q",
        "-b",
        address,
        "-t",
        BACKLOG,
        "-o",
        "beginning",
        "-c",
        str(records),
        "-f",
        "\n",
    ]
    read = subprocess.run([*command, *(f"-X{it}" for it in properties)], capture_output=True, check=True)
    assert len(read.stdout) == records
    return time.monotonic() - began


def has_read(watcher: Daemon, records: int) -> bool:
    queues = [queue for queue in watcher.get("/v1/status")["queues"] if queue["queue"] == BACKLOG]
    return any(queue["depth"] == records and not queue["depth_estimated"] for queue in queues)


def catch_up(address: str, records: int, codec: str, rounds: int) -> None:
    # By default kcat sleeps for a second whenever its queue fills, so it also runs with a queue that never does.
    unbraked = ("queued.max.messages.kbytes=2097151", "queued.min.messages=10000000")
    plain, tuned, own, cpu, peak = [], [], [], [], []
    for _ in range(rounds):
        plain.append(kcat_seconds(address, records))
        tuned.append(kcat_seconds(address, records, *unbraked))
        with daemon(f"kafka://{address}") as watcher:
            wait_until("the backlog", lambda: has_read(watcher, records), every=0.1)
            own.append(time.monotonic() - watcher.started)
            cpu.append(cpu_seconds(watcher.process.pid))
            peak.append(memory_mib(watcher.process.pid, "VmHWM"))
    report(
        "kafka catch-up",
        records=records,
        codec=codec,
        dlqd_per_second=round(records / median(own)),
        kcat_per_second=round(records / median(plain)),
        tuned_kcat_per_second=round(records / median(tuned)),
        share_of_faster_kcat=min(median(plain), median(tuned)) / median(own),
        dlqd_cpu_seconds=median(cpu),
        dlqd_peak_mib=max(peak),
    )


def floods(address: str, load: Load, records: int, count: int, during_catch_up: bool) -> None:
    """Each flood is of a new job type, so each raises an alert of its own."""
    delays: list[float] = []
    while len(delays) < count:
        topic = f"payments{len(delays)}{during_catch_up}-dlt"
        load(f"create {topic} 1")
        topics = f"{topic},{BACKLOG}" if during_catch_up else topic
        with webhook() as (url, calls), daemon(f"kafka://{address}?topics={topics}", "--webhook", url) as watcher:
            wait_until("the topic", lambda: watcher.get("/v1/status")["queues"])
            time.sleep(0.3)
            for _ in range(min(25, count - len(delays))):
                job_type = f"Flood{len(delays)}"
                began = load(f"send {topic} {FLOOD} {job_type}")

                def arrivals(job_type: str = job_type) -> list[float]:
                    return [at for at, body in calls if body["data"]["job_type"] == job_type]

                wait_until("the alert", arrivals, patience=60, every=0.005)
                delays.append(arrivals()[0] - began)
                if during_catch_up and has_read(watcher, records):
                    break
                time.sleep(0.1)
    work = "kafka flood to webhook" + (", while another topic catches up" if during_catch_up else "")
    report(work, floods=len(delays), p50_seconds=median(delays), p99_seconds=quantile(delays, 0.99))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="each takes 4 KB of the temporary folder")
    parser.add_argument("--codec", default="none", choices=["none", "gzip", "snappy", "lz4", "zstd"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--floods", type=int, default=100)
    args = parser.parse_args()
    with kafka(args.codec) as (address, load):
        load(f"create {BACKLOG} {PARTITIONS}")
        load(f"send {BACKLOG} {args.records} Order")
        catch_up(address, args.records, args.codec, args.rounds)
        for during_catch_up in (False, True) if args.floods else ():
            floods(address, load, args.records, args.floods, during_catch_up)


if __name__ == "__main__":
    main()

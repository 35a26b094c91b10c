"""Kafka: catching up beside kcat, the time from a flood to the webhook, a slow link, and memory.

Name parts on the command line to run only those. KAFKA_SCALE=0.01 makes the backlogs a hundred times smaller, and
KAFKA_CODEC compresses them. At full size a backlog takes 4 GB of the temporary folder.
"""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from subprocess import DEVNULL, PIPE
from typing import Any

from common import (
    BINARY,
    TOOLS,
    Daemon,
    cpu_seconds,
    daemon,
    free_port,
    memory_mib,
    quantile,
    report,
    run_parts,
    running,
    slow_link,
    wait_until,
    webhook,
)

# The tests' options stop at the first compiler tier, which would slow the broker and flatter dlqd.
JAVA = ["java", f"@{TOOLS}/kafka/options", "-XX:TieredStopAtLevel=4"]
BACKLOG = "orders-dlt"
PARTITIONS = 6
FLOOD = 200
SCALE = float(os.environ.get("KAFKA_SCALE", "1"))
CODEC = os.environ.get("KAFKA_CODEC", "none")
RECORDS = int(1_000_000 * SCALE)
ROUNDS = 3

# Gives a line to tests/fixtures/kafka/Load.java, and returns when it began to obey, in epoch seconds.
Load = Callable[[str], float]


@contextmanager
def kafka(more_listeners: str = "", port: int = 0, controller: int = 0) -> Iterator[tuple[str, Load]]:
    port = port or free_port()
    address = f"127.0.0.1:{port}"
    arguments = [str(port), str(controller or free_port()), more_listeners]
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*JAVA, "Broker", folder, *arguments], stdout=DEVNULL, stderr=DEVNULL),
    ):
        probe = ["kcat", "-L", "-b", address]
        wait_until("Kafka", lambda: subprocess.run(probe, capture_output=True, check=False).returncode == 0, every=0.5)
        with running([*JAVA, "Load", address, CODEC], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as writer:

            def load(line: str) -> float:
                assert writer.stdin and writer.stdout
                print(line, file=writer.stdin, flush=True)
                return int(writer.stdout.readline()) / 1000

            yield address, load


@contextmanager
def distant_kafka() -> Iterator[tuple[str, Load]]:
    """A broker that is 40 ms away in each direction. The load is written over a direct link."""
    direct, controller, behind_link = free_port(), free_port(), free_port()
    with slow_link(behind_link) as link:
        common = f"PLAINTEXT://127.0.0.1:{direct},CONTROLLER://127.0.0.1:{controller}"
        settings = f"""
            listeners={common},DISTANT://127.0.0.1:{behind_link}
            advertised.listeners={common},DISTANT://127.0.0.1:{link}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,DISTANT:PLAINTEXT"""
        with kafka(settings, direct, controller) as (_, load):
            yield f"127.0.0.1:{link}", load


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


def catch_up(writer: str) -> None:
    with kafka() as (address, load):
        load(f"create {BACKLOG} {PARTITIONS}")
        load(f"send {BACKLOG} {RECORDS} Order {writer}")
        race_with_kcat(address, RECORDS, writer)


def race_with_kcat(address: str, records: int, writer: str) -> None:
    # By default kcat sleeps for a second whenever its queue fills, so it also runs with a queue that never does.
    unbraked = ("queued.max.messages.kbytes=2097151", "queued.min.messages=10000000")
    plain, tuned, own, cpu, peak = [], [], [], [], []
    for _ in range(ROUNDS):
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
        format=writer,
        codec=CODEC,
        dlqd_per_second=round(records / median(own)),
        kcat_per_second=round(records / median(plain)),
        tuned_kcat_per_second=round(records / median(tuned)),
        share_of_faster_kcat=min(median(plain), median(tuned)) / median(own),
        dlqd_cpu_seconds=median(cpu),
        dlqd_peak_mib=max(peak),
    )


def floods() -> None:
    with kafka() as (address, load):
        load(f"create {BACKLOG} {PARTITIONS}")
        load(f"send {BACKLOG} {RECORDS} Order spring")
        for during_catch_up in (False, True):
            time_floods(address, load, RECORDS, max(1, int(100 * SCALE)), during_catch_up)


def time_floods(address: str, load: Load, records: int, count: int, during_catch_up: bool) -> None:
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
                began = load(f"send {topic} {FLOOD} {job_type} spring")

                def arrivals(job_type: str = job_type) -> list[float]:
                    return [at for at, body in calls if body["data"]["job_type"] == job_type]

                wait_until("the alert", arrivals, patience=60, every=0.005)
                delays.append(arrivals()[0] - began)
                if during_catch_up and has_read(watcher, records):
                    break
                time.sleep(0.1)
    work = "kafka flood to webhook" + (", while another topic catches up" if during_catch_up else "")
    report(work, floods=len(delays), p50_seconds=median(delays), p99_seconds=quantile(delays, 0.99))


def post(watcher: Daemon, path: str, body: object) -> Any:
    request = urllib.request.Request(
        watcher.url + path, json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


def plan(watcher: Daemon) -> str:
    """Plans a replay of the backlog, and returns the replay's path in the API."""
    path = f"/v1/replays/{post(watcher, '/v1/replays', {'queue': BACKLOG})['id']}"
    wait_until("the plan", lambda: watcher.get(path)["state"] != "planning", every=0.05)
    assert watcher.get(path)["plan"], watcher.get(path)
    return path


def over_slow_link() -> None:
    topics, groups, replays = 100, 100, 1000
    with distant_kafka() as (address, load):
        load("create orders 3")
        load("groups orders 1")
        load("create other 1")
        load(f"groups other {groups}")
        backlogs = {BACKLOG: replays} | {f"service{number}-dlt": 20 for number in range(1, topics)}
        for topic in backlogs:
            load(f"create {topic} 3")
        for topic, records in backlogs.items():
            load(f"send {topic} {records} Order small")
        total = sum(backlogs.values())

        def seconds(command: str) -> float:
            began = time.monotonic()
            subprocess.run([BINARY, command, f"kafka://{address}"], stdout=DEVNULL, check=command == "scan")
            return time.monotonic() - began

        figures = {"scan_seconds": seconds("scan"), "audit_seconds": seconds("audit")}
        # One stage with no limit on its rate, so that the time is that of the sends.
        config = f"[replay]\nsample = {replays}\nmax_rate = 100000"
        with daemon(f"kafka://{address}?replay=on", config=config) as watcher:

            def records_read() -> int:
                return sum(it["depth"] or 0 for it in watcher.get("/v1/status")["queues"] if not it["depth_estimated"])

            wait_until("every topic", lambda: records_read() == total, every=0.1)
            figures["watch_start_seconds"] = time.monotonic() - watcher.started
            began = time.monotonic()
            path = plan(watcher)
            figures["plan_seconds"] = time.monotonic() - began
            began = time.monotonic()
            post(watcher, f"{path}/approve", {"accept_groups": ["orders-0"]})
            wait_until("the sends", lambda: sum(it["sent"] for it in watcher.get(path)["stages"]) == replays, every=0.1)
            figures["replays_per_second"] = replays / (time.monotonic() - began)
        report("kafka at 40 ms each way", topics=topics, partitions=3 * topics, groups=groups + 1, **figures)


def memory() -> None:
    records = 2 * RECORDS
    with kafka() as (address, load):
        load("create orders 1")
        load(f"create {BACKLOG} {PARTITIONS}")
        load(f"send {BACKLOG} {records} Order small")
        scan = subprocess.Popen([BINARY, "scan", f"kafka://{address}"], stdout=DEVNULL)
        _, status, usage = os.wait4(scan.pid, 0)
        assert status == 0
        with daemon(f"kafka://{address}?replay=on") as watcher:
            wait_until("the backlog", lambda: has_read(watcher, records), every=0.2)
            after_catch_up = memory_mib(watcher.process.pid, "VmHWM")
            planned = watcher.get(plan(watcher))["plan"]["count"]
            report(
                "kafka memory",
                records=records,
                planned=planned,
                scan_peak_mib=usage.ru_maxrss / 1024,
                catch_up_peak_mib=after_catch_up,
                plan_peak_mib=memory_mib(watcher.process.pid, "VmHWM"),
            )


if __name__ == "__main__":
    run_parts(
        {
            "catch-up": lambda: catch_up("spring"),
            "catch-up-json": lambda: catch_up("json"),
            "floods": floods,
            "slow-link": over_slow_link,
            "memory": memory,
        }
    )

"""Measures dlqd on RabbitMQ. Name the parts to run, or none for all of them.

storm, storm_3.10  a tap, beside the fastest that RabbitMQ can dead-letter
floods             the time from the start of a flood to the webhook
slow_link          the start of a watch, scans and replays, over a link of 40 ms each way
deep_plan          the daemon's memory while it plans a replay from a very deep queue
cluster            publishers and dead letters while a node of three is lost, with and without taps
"""

import json
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from statistics import median
from typing import Any

from common import (
    BINARY,
    Daemon,
    cpu_seconds,
    daemon,
    fetch,
    memory_mib,
    quantile,
    report,
    run_parts,
    slow_link,
    wait_until,
    webhook,
)
from rabbitmq_nodes import Node, pika, rabbitmq, source_url

BODY = b"x" * 1024
PERSISTENT = pika.BasicProperties(delivery_mode=2)
FLOOD_SIZE = 200
# One daemon raises this many alerts, which stays under its cap on job types.
FLOODS_PER_DAEMON = 25
QUORUM = {"x-queue-type": "quorum"}
TOTAL = "dlqd_dead_letters_total"


@contextmanager
def work_and_dlq(node: Node, work: dict[str, Any] | None = None, dlq: dict[str, Any] | None = None) -> Iterator[Any]:
    """Declares `work`, which takes every key of amq.topic and dead-letters into `work.dlq`. Yields a channel."""
    with node.channel() as channel:
        channel.queue_declare("work", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout", **(work or {})})
        channel.queue_declare("work.dlq", durable=True, arguments=dlq)
        channel.queue_bind("work", "amq.topic", "#")
        channel.queue_bind("work.dlq", "amq.fanout")
        yield channel
        channel.queue_delete("work")
        channel.queue_delete("work.dlq")


@contextmanager
def watching(url: str, *args: str, config: str = "") -> Iterator[Daemon]:
    """Yields a daemon once its source is up, which is after its taps are bound."""
    with daemon(url, *args, config=config) as watcher:
        wait_until("the source", lambda: watcher.metric("dlqd_source_up"))
        yield watcher


def depth(channel: Any, queue: str) -> int:
    return int(channel.queue_declare(queue, passive=True).method.message_count)


def fill(channel: Any, exchange: str, queue: str, messages: int, size: int = len(BODY)) -> None:
    """Publishes messages of 20 job types, each with a different body, and waits until `queue` has them."""
    for number in range(messages):
        channel.basic_publish(exchange, f"order.{number % 20}", str(number).encode().ljust(size), PERSISTENT)
    wait_until(queue, lambda: depth(channel, queue) == messages)


def timed_command(*args: str) -> float:
    began = time.monotonic()
    subprocess.run([BINARY, *args], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def replay_command(watcher: Daemon, *args: str) -> Any:
    command = [BINARY, "replay", "--queue", "work.dlq", "--json", "--server", watcher.url, *args]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def push_out(node: Node, channel: Any, messages: int) -> tuple[float, float]:
    """Dead-letters as fast as RabbitMQ can, by giving a full queue a length limit of zero. Returns start and end."""
    fill(channel, "amq.topic", "work", messages)
    began = time.monotonic()
    node.api("PUT", "policies/%2F/empty", {"pattern": "^work$", "definition": {"max-length": 0}})
    wait_until("the dead letter queue", lambda: depth(channel, "work.dlq") == messages)
    ended = time.monotonic()
    node.api("DELETE", "policies/%2F/empty")
    return began, ended


def storm(release: str, messages: int = 200_000) -> None:
    with rabbitmq(release) as [node]:
        with work_and_dlq(node) as channel:
            began, ended = push_out(node, channel, messages)
        untapped_rate = messages / (ended - began)
        with work_and_dlq(node) as channel, watching(node.url + "&tap=on") as watcher:
            began, ended = push_out(node, channel, messages)
            wait_until("the count", lambda: watcher.metric(TOTAL) >= messages)
            counted = time.monotonic()
            lines = fetch(watcher.url + "/metrics").decode().splitlines()
            unknown = (line for line in lines if line.startswith(TOTAL) and '"unknown"' in line)
            report(
                f"rabbitmq {release} storm",
                messages=messages,
                broker_alone_per_second=round(untapped_rate),
                broker_tapped_per_second=round(messages / (ended - began)),
                dlqd_per_second=round(messages / (counted - began)),
                dlqd_behind_seconds=counted - ended,
                only_from_depth=round(sum(float(line.rsplit(" ", 1)[1]) for line in unknown)),
                dlqd_cpu_seconds=cpu_seconds(watcher.process.pid),
                dlqd_peak_mib=memory_mib(watcher.process.pid, "VmHWM"),
            )


def time_flood(channel: Any, calls: list[tuple[float, Any]], job_type: str) -> float:
    def arrivals() -> list[float]:
        return [at for at, body in calls if body["data"]["job_type"] == job_type]

    began = time.time()
    for _ in range(FLOOD_SIZE):
        channel.basic_publish("amq.topic", job_type, BODY)
    wait_until("the alert", arrivals, patience=60, every=0.005)
    return arrivals()[0] - began


def floods(total: int = 100) -> None:
    """Each flood is of a new job type, so each raises an alert of its own."""
    delays: list[float] = []
    with rabbitmq() as [node]:
        while len(delays) < total:
            with (
                work_and_dlq(node, work={"x-message-ttl": 0}) as channel,
                webhook() as (url, calls),
                watching(node.url + "&tap=on", "--webhook", url),
            ):
                for _ in range(min(FLOODS_PER_DAEMON, total - len(delays))):
                    delays.append(time_flood(channel, calls, f"flood{len(delays)}"))
                    time.sleep(0.1)
    report("rabbitmq flood to webhook", floods=total, p50_seconds=median(delays), p99_seconds=quantile(delays, 0.99))


def time_many_queues(node: Node, url: str, queues: int) -> None:
    with node.channel() as channel:
        names = [f"queue{number}.dlq" for number in range(queues)]
        for name in names:
            channel.queue_declare(name, durable=True)
            channel.queue_bind(name, "amq.direct", name)
        starts = {}
        for tap in ("off", "on"):
            with watching(f"{url}&tap={tap}") as watcher:
                starts[f"start_tap_{tap}_seconds"] = time.monotonic() - watcher.started
        report("rabbitmq slow link", queues=queues, **starts, scan_seconds=timed_command("scan", url))
        for name in names:
            channel.queue_delete(name)


def time_replay(node: Node, url: str, queue_type: str, messages: int) -> None:
    """The replay is one stage with no limit on its rate, so that only the link and the broker slow it."""
    config = f"[replay]\nsample = {messages}\nmax_rate = 100000\nmax_waiting = {messages + 1}"
    with work_and_dlq(node, dlq={"x-queue-type": queue_type}) as channel:
        fill(channel, "amq.fanout", "work.dlq", messages)
        with watching(url + "&replay=on", config=config) as watcher:
            began = time.monotonic()
            replay_command(watcher, "--yes", "--detach")
            approved = time.monotonic()
            wait_until("the replay", lambda: depth(channel, "work") >= messages)
            report(
                f"rabbitmq slow link replay from {queue_type}",
                messages=messages,
                plan_seconds=approved - began,
                per_second=round(messages / (time.monotonic() - approved)),
            )


def over_slow_link(queues: int = 200, inspected: int = 20_000, replayed: int = 1000) -> None:
    with rabbitmq() as [node], slow_link(node.amqp) as amqp, slow_link(node.http) as http:
        url = source_url([amqp], [http])
        time_many_queues(node, url, queues)
        with work_and_dlq(node) as channel:
            fill(channel, "amq.fanout", "work.dlq", inspected)
            report("rabbitmq slow link inspect", messages=inspected, seconds=timed_command("scan", url, "--inspect"))
        for queue_type in ("classic", "quorum"):
            time_replay(node, url, queue_type, replayed)


def deep_plan(messages: int = 500_000) -> None:
    with rabbitmq() as [node]:
        for queue_type in ("classic", "quorum"):
            with work_and_dlq(node, dlq={"x-queue-type": queue_type}) as channel:
                fill(channel, "amq.fanout", "work.dlq", messages, size=100)
                with watching(node.url + "&replay=on") as watcher:
                    idle_mib = memory_mib(watcher.process.pid)
                    began = time.monotonic()
                    planned = replay_command(watcher, "--limit", "10")["plan"]["count"]
                    report(
                        f"rabbitmq plan from {queue_type}",
                        messages=messages,
                        planned=planned,
                        seconds=time.monotonic() - began,
                        idle_mib=idle_mib,
                        peak_mib=memory_mib(watcher.process.pid, "VmHWM"),
                    )


def declare_cluster_queues(vhost: str, place: str, healthy: Node, leader: Node) -> None:
    """Declares two quorum DLQs whose leader is `leader`. An application publishes to one of them. The other gets the
    dead letters of an at-least-once work queue, whose messages expire at once."""
    with healthy.channel(vhost) as near, leader.channel(vhost) as far:
        for name in (f"{place}.published", f"{place}.expired"):
            far.exchange_declare(name, "fanout", durable=True)
            far.queue_declare(f"{name}.dlq", durable=True, arguments=QUORUM)
            far.queue_bind(f"{name}.dlq", name)
        at_least_once = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
        expiring = {"x-message-ttl": 0, "x-dead-letter-exchange": f"{place}.expired"}
        near.queue_declare(f"{place}.work", durable=True, arguments={**QUORUM, **at_least_once, **expiring})


def time_confirm(channel: Any, place: str) -> float:
    began = time.monotonic()
    channel.basic_publish(f"{place}.published", "job", BODY, PERSISTENT)
    return time.monotonic() - began


def time_dead_letters(channel: Any, place: str, deaths: int, calls: Iterator[int]) -> float:
    """`calls` counts from 1, to tell how many dead letters the DLQ must hold in all."""
    expected = next(calls) * deaths
    began = time.monotonic()
    for number in range(deaths):
        channel.basic_publish("", f"{place}.work", str(number).encode(), PERSISTENT)
    wait_until("the dead letters", lambda: depth(channel, f"{place}.expired.dlq") >= expected)
    return time.monotonic() - began


def lose_node(nodes: list[Node], fault: str, number: signal.Signals, deaths: int) -> None:
    """Each tap mode has its own vhost and daemon, and all meet the same fault at the same moment. `off` is the control.
    Every daemon is connected to the node that is lost. Half of the DLQs have their leader there."""
    healthy, victim, _ = nodes
    modes = ("off", "on", "durable")
    leaders = {"leader_lost": victim, "follower_lost": healthy}
    with ExitStack() as stack:
        watchers = {}
        probes = {}
        for mode in modes:
            vhost = f"{fault}-{mode}"
            healthy.api("PUT", f"vhosts/{vhost}", {})
            for place, leader in leaders.items():
                declare_cluster_queues(vhost, place, healthy, leader)
                publisher = stack.enter_context(healthy.channel(vhost))
                publisher.confirm_delivery()
                probes[mode, f"{place}_confirm_seconds"] = partial(time_confirm, publisher, place)
                producer = stack.enter_context(healthy.channel(vhost))
                probes[mode, f"{place}_dead_letters_seconds"] = partial(
                    time_dead_letters, producer, place, deaths, count(1)
                )
            url = source_url([victim.amqp, healthy.amqp], [victim.http, healthy.http], vhost)
            watchers[mode] = stack.enter_context(watching(f"{url}&tap={mode}&poll=2s"))

        # Each probe runs once beforehand. RabbitMQ registers a new publisher with the queue's leader, and if that
        # node is frozen, this takes a minute with or without a tap.
        for probe in probes.values():
            probe()
        time.sleep(10)
        victim.signal(number)
        if number != signal.SIGSTOP:
            victim.process.wait()
        with ThreadPoolExecutor(len(probes)) as pool:
            seconds = dict(zip(probes, pool.map(lambda probe: probe(), probes.values()), strict=True))
        if number == signal.SIGSTOP:
            victim.signal(signal.SIGCONT)
        else:
            victim.start(nodes)

        died = 2 * len(leaders) * (deaths + 1)
        wait_until("the counts", lambda: all(watcher.metric(TOTAL) >= died for watcher in watchers.values()))
        # The broker's statistics can be wrong for some seconds after a node returns.
        time.sleep(10)
        for mode, watcher in watchers.items():
            figures = {name: value for (of_mode, name), value in seconds.items() if of_mode == mode}
            report(f"rabbitmq node {fault}, tap={mode}", **figures, died=died, counted=round(watcher.metric(TOTAL)))
    for mode in modes:
        healthy.api("DELETE", f"vhosts/{fault}-{mode}")


def cluster(deaths: int = 200) -> None:
    with rabbitmq(size=3) as nodes:
        for fault, number in [("frozen", signal.SIGSTOP), ("killed", signal.SIGKILL), ("stopped", signal.SIGTERM)]:
            lose_node(nodes, fault, number, deaths)


if __name__ == "__main__":
    run_parts(
        {
            "storm": partial(storm, "4.2"),
            "storm_3.10": partial(storm, "3.10"),
            "floods": floods,
            "slow_link": over_slow_link,
            "deep_plan": deep_plan,
            "cluster": cluster,
        }
    )

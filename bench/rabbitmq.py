"""A tap beside the fastest that RabbitMQ can dead-letter, and the time from the start of a flood to the webhook."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from common import (
    TOOLS,
    Daemon,
    cpu_seconds,
    daemon,
    fetch,
    free_port,
    memory_mib,
    quantile,
    report,
    running,
    wait_until,
    webhook,
)

sys.path += map(str, TOOLS.glob("rabbitmq-python/lib/*/site-packages"))
pika = import_module("pika")

PROGRAMS = {"3": ["rabbitmq3/bin"], "4": ["rabbitmq4/lib/rabbitmq/sbin", "rabbitmq4/bin"]}
BODY = b"x" * 1024
FLOOD = 200


class Broker:
    def __init__(self, amqp: int, http: int) -> None:
        self.amqp, self.http = amqp, http
        self.url = f"amqp://127.0.0.1:{amqp}/%2F?management=http://127.0.0.1:{http}"

    def api(self, method: str, path: str, body: object = None) -> None:
        headers = {"authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "content-type": "application/json"}  # guest:guest
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.http}/api/{path}", data, headers, method=method)
        urllib.request.urlopen(request, timeout=120).close()

    def is_up(self) -> bool:
        socket.create_connection(("127.0.0.1", self.amqp)).close()
        self.api("GET", "overview")
        return True

    @contextmanager
    def queues(self, **arguments: object) -> Iterator[Any]:
        """`work` takes every key of amq.topic, and dead-letters into `work.dlq`."""
        with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", self.amqp, heartbeat=0)) as connection:
            channel = connection.channel()
            channel.queue_declare("work", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout", **arguments})
            channel.queue_declare("work.dlq", durable=True)
            channel.queue_bind("work", "amq.topic", "#")
            channel.queue_bind("work.dlq", "amq.fanout")
            yield channel
            channel.queue_delete("work")
            channel.queue_delete("work.dlq")


@contextmanager
def rabbitmq(release: str) -> Iterator[Broker]:
    broker, epmd = Broker(free_port(), free_port()), str(free_port())
    with tempfile.TemporaryDirectory() as home:
        files = {
            "CONFIG_FILE": f"listeners.tcp.1 = 127.0.0.1:{broker.amqp}\n"
            f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {broker.http}\n",
            "ENABLED_PLUGINS_FILE": "[rabbitmq_management].",
            "CONF_ENV_FILE": "",
        }
        for name, text in files.items():
            Path(home, f"{name}.conf").write_text(text)
        env = {
            **{f"RABBITMQ_{name}": f"{home}/{name}.conf" for name in files},
            **{f"RABBITMQ_{name}": f"{home}/{name}" for name in ("MNESIA_BASE", "LOG_BASE", "PID_FILE")},
            "RABBITMQ_NODENAME": "bench@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false",
            "ERL_EPMD_PORT": epmd,
            "HOME": home,
            "LANG": "C.UTF-8",
            "PATH": os.pathsep.join([*(str(TOOLS / folder) for folder in PROGRAMS[release]), os.defpath]),
        }
        with (
            running(["epmd", "-address", "127.0.0.1", "-port", epmd], env=env),
            running(["rabbitmq-server"], env=env, cwd=home, stdout=subprocess.DEVNULL),
        ):
            wait_until("RabbitMQ", broker.is_up, every=0.2)
            yield broker


def depth(channel: Any, queue: str) -> int:
    return int(channel.queue_declare(queue, passive=True).method.message_count)


def push_out(broker: Broker, channel: Any, messages: int) -> tuple[float, float]:
    """Nothing dead-letters faster than a full queue that is given a length limit of zero. Returns start and end."""
    for number in range(messages):
        channel.basic_publish("amq.topic", f"order.{number % 20}", BODY, pika.BasicProperties(delivery_mode=2))
    wait_until("the work queue", lambda: depth(channel, "work") == messages)
    began = time.monotonic()
    broker.api("PUT", "policies/%2F/empty", {"pattern": "^work$", "definition": {"max-length": 0}})
    wait_until("the dead letter queue", lambda: depth(channel, "work.dlq") == messages)
    ended = time.monotonic()
    broker.api("DELETE", "policies/%2F/empty")
    return began, ended


@contextmanager
def tapped(broker: Broker, *args: str) -> Iterator[Daemon]:
    with daemon(broker.url + "&tap=on", *args) as watcher:
        wait_until("the tap", lambda: watcher.metric("dlqd_source_up"))
        yield watcher


def storm(broker: Broker, release: str, messages: int) -> None:
    with broker.queues() as channel:
        began, ended = push_out(broker, channel, messages)
    alone = messages / (ended - began)
    with broker.queues() as channel, tapped(broker) as watcher:
        began, ended = push_out(broker, channel, messages)
        wait_until("the count", lambda: watcher.metric("dlqd_dead_letters_total") >= messages)
        counted = time.monotonic()
        lines = fetch(watcher.url + "/metrics").decode().splitlines()
        unknown = (line for line in lines if line.startswith("dlqd_dead_letters_total") and '"unknown"' in line)
        report(
            f"rabbitmq {release} storm",
            messages=messages,
            broker_alone_per_second=round(alone),
            broker_tapped_per_second=round(messages / (ended - began)),
            dlqd_per_second=round(messages / (counted - began)),
            dlqd_behind_seconds=counted - ended,
            only_from_depth=round(sum(float(line.rsplit(" ", 1)[1]) for line in unknown)),
            dlqd_cpu_seconds=cpu_seconds(watcher.process.pid),
            dlqd_peak_mib=memory_mib(watcher.process.pid, "VmHWM"),
        )


def floods(broker: Broker, release: str, count: int) -> None:
    """Each flood is of a new job type, so each raises an alert of its own."""
    delays: list[float] = []
    while len(delays) < count:
        with (
            broker.queues(**{"x-message-ttl": 0}) as channel,
            webhook() as (url, calls),
            tapped(broker, "--webhook", url),
        ):
            for _ in range(min(25, count - len(delays))):
                began, key = time.time(), f"flood{len(delays)}"
                for _ in range(FLOOD):
                    channel.basic_publish("amq.topic", key, BODY)

                def arrivals(key: str = key) -> list[float]:
                    return [at for at, body in calls if body["data"]["job_type"] == key]

                wait_until("the alert", arrivals, patience=60, every=0.005)
                delays.append(arrivals()[0] - began)
                time.sleep(0.1)
    report(
        f"rabbitmq {release} flood to webhook",
        floods=count,
        p50_seconds=median(delays),
        p99_seconds=quantile(delays, 0.99),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=PROGRAMS, default="4")
    parser.add_argument("--messages", type=int, default=200_000)
    parser.add_argument("--floods", type=int, default=100)
    args = parser.parse_args()
    with rabbitmq(args.release) as broker:
        storm(broker, args.release, args.messages)
        if args.floods:
            floods(broker, args.release, args.floods)


if __name__ == "__main__":
    main()

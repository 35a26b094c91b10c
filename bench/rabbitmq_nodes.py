"""Starts RabbitMQ nodes on loopback for bench/rabbitmq.py, alone or as a cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from common import TOOLS, free_port, running, wait_until

sys.path += map(str, TOOLS.glob("rabbitmq-python/lib/*/site-packages"))
pika = import_module("pika")

# Where scripts/setup put the programs of each release.
PROGRAMS = {"3.10": ["rabbitmq3/bin"], "4.2": ["rabbitmq4/lib/rabbitmq/sbin", "rabbitmq4/bin"]}
# Erlang stays on loopback. It does not spin while idle, because it shares the cores with dlqd and with other nodes.
ERLANG_OPTIONS = (
    "-setcookie bench -kernel inet_dist_use_interface {127,0,0,1} -start_epmd false "
    "+sbwt none +sbwtdcpu none +sbwtdio none"
)


def source_url(amqp_ports: Sequence[int], http_ports: Sequence[int], vhost: str = "%2F") -> str:
    hosts = ",".join(f"127.0.0.1:{port}" for port in amqp_ports)
    management = ",".join(f"http://127.0.0.1:{port}" for port in http_ports)
    return f"amqp://{hosts}/{vhost}?management={management}"


class Node:
    def __init__(self, home: Path, env: dict[str, str], cleanup: ExitStack) -> None:
        self.amqp = free_port()
        self.http = free_port()
        self.name = f"bench{self.amqp}@localhost"
        self.url = source_url([self.amqp], [self.http])
        self.home = home
        self.env = env
        self.cleanup = cleanup

    def start(self, cluster: Sequence["Node"]) -> None:
        """Starts the node, in a cluster with the given nodes, and waits until it answers."""
        config = [
            f"listeners.tcp.1 = 127.0.0.1:{self.amqp}",
            "management.tcp.ip = 127.0.0.1",
            f"management.tcp.port = {self.http}",
            "cluster_formation.peer_discovery_backend = classic_config",
            *(f"cluster_formation.classic_config.nodes.{n} = {node.name}" for n, node in enumerate(cluster, 1)),
        ]
        files = {
            "CONFIG_FILE": "\n".join(config),
            "ENABLED_PLUGINS_FILE": "[rabbitmq_management].",
            "CONF_ENV_FILE": "",
        }
        self.home.mkdir(exist_ok=True)
        for name, text in files.items():
            (self.home / f"{name}.conf").write_text(text + "\n")
        env = {
            **self.env,
            **{f"RABBITMQ_{name}": f"{self.home}/{name}.conf" for name in files},
            **{f"RABBITMQ_{name}": f"{self.home}/{name}" for name in ("MNESIA_BASE", "LOG_BASE", "PID_FILE")},
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
        }
        server = running(["rabbitmq-server"], env=env, cwd=self.home, stdout=subprocess.DEVNULL)
        self.process = self.cleanup.enter_context(server)
        wait_until("RabbitMQ", self.is_up, every=0.2)

    def signal(self, number: signal.Signals) -> None:
        """Signals the Erlang runtime itself, past its start script."""
        os.kill(int((self.home / "PID_FILE").read_text()), number)

    def api(self, method: str, path: str, body: object = None) -> Any:
        headers = {"authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "content-type": "application/json"}  # guest:guest
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.http}/api/{path}", data, headers, method=method)
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.loads(reply.read() or "null")

    def is_up(self) -> bool:
        socket.create_connection(("127.0.0.1", self.amqp)).close()
        return bool(self.api("GET", "overview"))

    @contextmanager
    def channel(self, vhost: str = "/") -> Iterator[Any]:
        with pika.BlockingConnection(
            pika.ConnectionParameters("127.0.0.1", self.amqp, vhost, heartbeat=0)
        ) as connection:
            yield connection.channel()


@contextmanager
def rabbitmq(release: str = "4.2", size: int = 1) -> Iterator[list[Node]]:
    """Yields the nodes of a running broker, and kills them afterwards."""
    port_mapper = str(free_port())
    with tempfile.TemporaryDirectory() as home, ExitStack() as cleanup:
        env = {
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": ERLANG_OPTIONS,
            "ERL_EPMD_PORT": port_mapper,
            "HOME": home,
            "LANG": "C.UTF-8",
            "PATH": os.pathsep.join([*(str(TOOLS / folder) for folder in PROGRAMS[release]), os.defpath]),
        }
        cleanup.enter_context(running(["epmd", "-address", "127.0.0.1", "-port", port_mapper], env=env))
        nodes: list[Node] = []
        for number in range(size):
            nodes.append(Node(Path(home, str(number)), env, cleanup))
            nodes[-1].start(nodes)
        yield nodes

"""What the benchmarks share: the binary, child processes, a webhook and the report."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("DLQD_BINARY", str(ROOT / "target/dist/dlqd"))
TOOLS = Path(os.environ.get("DLQD_TOOLS", ROOT / "target/tools"))


def report(work: str, **figures: object) -> None:
    shown = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in figures.items()
    )
    print(f"{work}: {' '.join(shown)}", flush=True)


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(what: str, done: Callable[[], object], patience: float = 300, every: float = 0.02) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            if done():
                return
        except OSError:
            pass
        time.sleep(every)
    raise TimeoutError(f"gave up waiting for {what}")


def fetch(url: str, body: bytes | None = None) -> bytes:
    with urllib.request.urlopen(url, body, timeout=120) as reply:
        return bytes(reply.read())


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Runs a command in a process group of its own, and kills the group afterwards."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def slow_link(target_port: int, delay: float = 0.04, port: int | None = None) -> Iterator[int]:
    """Yields a loopback port that reaches `target_port` with `delay` seconds added in each direction."""
    port = port or free_port()
    command = [sys.executable, str(ROOT / "bench/slow_link.py"), str(port), str(target_port), str(delay)]
    with running(command, stdout=subprocess.PIPE) as proxy:
        assert proxy.stdout and proxy.stdout.readline(), "the slow link did not start"
        yield port


def run_parts(parts: Mapping[str, Callable[[], object]]) -> None:
    """Runs the parts of a benchmark that the command line names, or all of them."""
    names = sys.argv[1:] or list(parts)
    if unknown := [name for name in names if name not in parts]:
        sys.exit(f"there is no part {unknown[0]}: choose from {', '.join(parts)}")
    for name in names:
        parts[name]()


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    """VmRSS is the resident size now, and VmHWM its peak."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Daemon:
    def __init__(self, process: subprocess.Popen[Any], url: str, started: float) -> None:
        self.process, self.url, self.started = process, url, started

    def get(self, path: str) -> Any:
        return json.loads(fetch(self.url + path))

    def metric(self, name: str) -> float:
        """The sum of a metric's series."""
        lines = fetch(self.url + "/metrics").decode().splitlines()
        return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith((name + "{", name + " ")))


@contextmanager
def daemon(*args: str, config: str = "", folder: Path | None = None) -> Iterator[Daemon]:
    """Runs `dlqd run` in `folder`, or in a new one, and yields when it is ready."""
    with tempfile.TemporaryDirectory() as scratch:
        home = folder or Path(scratch)
        (home / "dlqd.toml").write_text(config)
        address = f"127.0.0.1:{free_port()}"
        command = [BINARY, "run", "--config", "dlqd.toml", "--data-dir", "data", "--listen", address, *args]
        started = time.monotonic()
        with (home / "log").open("a") as log, running(command, cwd=home, stdout=log, stderr=log) as process:
            wait_until("dlqd", lambda: fetch(f"http://{address}/readyz"), patience=60, every=0.005)
            yield Daemon(process, f"http://{address}", started)


@contextmanager
def webhook() -> Iterator[tuple[str, list[tuple[float, Any]]]]:
    """Yields a URL, and the list that gets each call's arrival time (epoch seconds) and JSON body."""
    calls: list[tuple[float, Any]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            calls.append((time.time(), json.loads(self.rfile.read(int(self.headers["content-length"])))))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", calls
        finally:
            server.shutdown()

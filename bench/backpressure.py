"""A two-minute bad deploy under a real BullMQ producer at 200 jobs a second, guarded beside unguarded."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bullmq import redis
from common import BINARY, ROOT, TOOLS, daemon, report, running

BAD_SECONDS = 120
LEASE_SECONDS = 30


def play(name: str, mode: str | None, kill: bool) -> dict[str, Any]:
    """With `kill`, dlqd dies in the middle of the incident, and no fix comes."""
    with redis() as server, daemon(server.url) as dlqd:
        guard = {"url": dlqd.url, "mode": mode} if mode else None
        script = ROOT / "tests/fixtures/throttle/bench.js"
        command = ["node", str(script), str(TOOLS / "bullmq/node_modules/bullmq5"), str(server.port), json.dumps(guard)]
        with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as app:

            def tell(broken: bool) -> Any:
                assert app.stdin and app.stdout
                print(json.dumps(broken), file=app.stdin, flush=True)
                return json.loads(app.stdout.readline())

            def deploy(version: str, broken: bool) -> None:
                subprocess.run(
                    [BINARY, "deploy", "shop", version, "--server", dlqd.url], check=True, capture_output=True
                )
                tell(broken)

            time.sleep(15)
            deploy("bad", broken=True)
            time.sleep(20 if kill else BAD_SECONDS)
            ended = time.time()
            if kill:
                dlqd.process.kill()
            else:
                deploy("good", broken=False)
            time.sleep(LEASE_SECONDS + 15)
            counts = tell(kill)
    charge, email = counts["charge"], counts["email"]
    figures = {"dead_letters": charge["dead"], "other_jobs_held": email["held"]}
    report(name, **figures, full_rate_after_s=max(0.0, charge["lastHeldAt"] / 1000 - ended))
    return figures


def main() -> None:
    runs = {
        "unguarded": (None, False),
        "guarded, waiting": ("wait", False),
        "guarded, throwing": ("throw", False),
        "guarded, and dlqd killed": ("throw", True),
    }
    with ThreadPoolExecutor(len(runs)) as pool:
        dead = [figures["dead_letters"] for figures in pool.map(lambda name: play(name, *runs[name]), runs)]
    report("fewer dead letters", waiting=1 - dead[1] / dead[0], throwing=1 - dead[2] / dead[0])


if __name__ == "__main__":
    main()

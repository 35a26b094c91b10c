"""Pages of `dlqd backtest` on simulated histories, beside the best PromQL rule, and its rate."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from common import BINARY, ROOT, report, run_parts

REGIMES = {"usual": [], "harder": ["--wobble", "0.35", "--clump", "5", "--batches", "7"]}
SEEDS = [101, 102, 103, 104, 105]
PEER = "z-score unless yesterday too"


def script(name: str, *args: object) -> list[Any]:
    output = subprocess.check_output([sys.executable, ROOT / f"bench/incidents/{name}.py", *map(str, args)])
    return [json.loads(line) for line in output.splitlines()]


def scores(seed: int, options: list[str]) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        history, found = Path(scratch), {}
        script("generate", history, "--seed", seed, *options)
        for sensitivity in ["normal", "low", "high"]:
            command = [BINARY, "backtest", str(history / "events.ndjson"), "--json", "--sensitivity", sensitivity]
            (history / "alerts").write_bytes(subprocess.check_output(command))
            found[f"dlqd {sensitivity}"] = script("score", history / "truth.json", history / "alerts")[0]
        return found | {"PromQL": next(row for row in script("baselines", history) if row["rule"] == PEER)}


def rate(days: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        script("generate", scratch, "--days", days)
        events, took = Path(scratch) / "events.ndjson", []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run([BINARY, "backtest", events, "--json"], stdout=subprocess.DEVNULL, check=True)
            took.append(time.perf_counter() - began)
        count = events.read_bytes().count(b"\n")
    report(f"backtest of {days} days", events=count, per_second=round(count / min(took)))


def accuracy(regime: str) -> None:
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(scores, SEEDS, [REGIMES[regime]] * len(SEEDS)))
    for tool, first in runs[0].items():
        names = [name for name, value in first.items() if not isinstance(value, str)]
        report(f"{regime}, {tool}", **{name: float(mean(run[tool][name] for run in runs)) for name in names})


def speed() -> None:
    rate(13)
    rate(65)


if __name__ == "__main__":
    run_parts({"usual": lambda: accuracy("usual"), "harder": lambda: accuracy("harder"), "speed": speed})

#!/usr/bin/env python3
"""Score the PromQL rules a team would write over dead letter counters, each tuned on this history.

The rules are simulated on 15 s samples, with no scrape lag and no Alertmanager wait, and a rule that
fires again within 30 minutes is not counted as a new page. All of that favours them.
"""

import argparse
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from score import Record, score, seconds

STEP = 15
MINUTE, HOUR, DAY = 60 // STEP, 3600 // STEP, 86400 // STEP
REPORTED = ("recall", "median_delay_s", "mean_delay_s", "false_pages_per_day")


def shift(series: np.ndarray, steps: int) -> np.ndarray:
    return np.pad(series, ((0, 0), (steps, 0)))[:, : series.shape[1]]


def total(series: np.ndarray, steps: int) -> np.ndarray:
    running = series.cumsum(axis=1)
    return np.asarray(running - shift(running, steps))


def spread(series: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    average = total(series, steps) / steps
    return average, np.sqrt(np.maximum(total(series**2, steps) / steps - average**2, 0))


def candidates(counts: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    for window in (1, 2, 5, 10):
        now = total(counts, window * MINUTE)
        average, deviation = spread(now, DAY)
        yesterday = shift(total(counts, (window + 20) * MINUTE), DAY - 10 * MINUTE)
        for floor in (5, 10, 20, 40, 80, 160, 320):
            yield "static threshold", f"{window}m > {floor}", now > floor
        for k, floor in itertools.product((3, 4, 6, 8, 12), (3, 5, 8, 12, 20)):
            yield "z-score", f"{window}m > 1d mean + {k} sd + {floor}", now > average + k * deviation + floor
            bound = np.maximum(average + k * deviation, 2 * yesterday * min(1, window / 5)) + floor
            yield "z-score unless yesterday too", f"{window}m, {k} sd, floor {floor}", now > bound


def grafana_bands(counts: np.ndarray) -> np.ndarray:
    """The upper band of grafana/promql-anomaly-detection's adaptive strategy at its defaults."""
    now = total(counts, 5 * MINUTE)
    average, deviation = spread(now, HOUR)
    varied = deviation > average / 2
    smoothed = total(deviation * varied, 26 * HOUR) / np.maximum(total(varied, 26 * HOUR), 1)
    past = [shift(average + 2 * deviation, lag - HOUR // 2) for lag in (DAY, 7 * DAY)]
    above = now > np.maximum.reduce([average + 2 * smoothed, 1.5 * average, *past])
    return np.asarray(total(above, 5 * MINUTE) == 5 * MINUTE)


def with_cause_labels(counts: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Per cause: a z-score unless yesterday was the same, or a few sightings of a cause that is new."""
    new = shift(total(counts, 3 * DAY), 30 * MINUTE) == 0
    recent = total(counts, 30 * MINUTE)
    for window in (2, 5, 10):
        now = total(counts, window * MINUTE)
        average, deviation = spread(now, DAY)
        yesterday = shift(total(counts, (window + 20) * MINUTE), DAY - 10 * MINUTE)
        for k, floor in itertools.product((4, 6, 8, 12), (3, 8)):
            bound = np.maximum(average + k * deviation, 2 * yesterday * min(1, window / 5)) + floor
            yield f"{window}m, {k} sd, floor {floor}", (now > bound) | (new & (recent >= 2))


def pages(firing: np.ndarray, keys: list[tuple[str, ...]], start: float) -> list[Record]:
    jobs = sorted({key[:2] for key in keys})
    firing = np.array([firing[[key[:2] == job for key in keys]].any(axis=0) for job in jobs])
    fresh = firing & (shift(total(firing, 30 * MINUTE), 1) == 0)
    return [
        {"rule": "spike", "state": "firing", "queue": jobs[row][0], "job_type": jobs[row][1], "cause_title": None}
        | {"id": f"{row}/{step}", "page": True}
        | {"at": datetime.fromtimestamp(start + (step + 1) * STEP, UTC).isoformat()}
        for row, step in zip(*np.nonzero(fresh), strict=False)
    ]


def load(events: Path, start: float, steps: int, by_cause: bool) -> tuple[list[tuple[str, ...]], np.ndarray]:
    series: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for event in map(json.loads, events.open()):
        if event["type"] == "dead_letter":
            cause = re.sub(r"\d+", "", event["error"]) if by_cause else ""
            series[event["queue"], event["job_type"], cause].append(int(seconds(event["at"]) - start) // STEP)
    keys = [key for key, times in series.items() if len(times) > 1]
    return keys, np.array([np.bincount(series[key], minlength=steps) for key in keys], dtype=float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path, help="a folder that generate.py wrote")
    parser.add_argument("--budget", type=float, default=0.5, help="false pages a day allowed")
    args = parser.parse_args()
    truth = json.loads((args.history / "truth.json").read_text())
    start = seconds(truth["from"])
    steps = int(seconds(truth["to"]) - start) // STEP + HOUR
    results: dict[str, list[Record]] = defaultdict(list)

    def record(rule: str, setting: str, firing: np.ndarray) -> None:
        figures = score(truth, pages(firing, keys, start))
        results[rule].append({"rule": rule, "setting": setting} | {name: figures[name] for name in REPORTED})

    keys, counts = load(args.history / "events.ndjson", start, steps, by_cause=False)
    for rule, setting, firing in candidates(counts):
        record(rule, setting, firing)
    record("Grafana adaptive bands", "defaults", grafana_bands(counts))
    keys, counts = load(args.history / "events.ndjson", start, steps, by_cause=True)
    for setting, firing in with_cause_labels(counts):
        record("with perfect cause labels", setting, firing)
    for rows in results.values():
        print(
            json.dumps(min(rows, key=lambda row: (max(row["false_pages_per_day"], args.budget), row["mean_delay_s"])))
        )


if __name__ == "__main__":
    main()

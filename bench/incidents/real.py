#!/usr/bin/env python3
"""Play real count series through `dlqd backtest`, and score its pages beside those of a simple record rule.

The input is a checkout of the Numenta Anomaly Benchmark (https://github.com/numenta/NAB). Its Twitter series count
mentions of companies in five-minute steps, and its authors have labelled their anomalies.
"""

import argparse
import csv
import json
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

STEP = 300
DAY = 86400
WARM_UP = 750 * STEP  # The benchmark does not score the start of a series.
SAME_PAGE = 1800  # A page this soon after another is not counted again.


@dataclass
class Series:
    name: str
    times: np.ndarray  # The end of each step.
    counts: np.ndarray
    anomalies: list[tuple[float, float]]


def seconds(text: str) -> float:
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def load(benchmark: Path, name: str) -> Series:
    file = f"realTweets/Twitter_volume_{name}.csv"
    rows = list(csv.DictReader((benchmark / "data" / file).read_text().splitlines()))
    windows = json.loads((benchmark / "labels/combined_windows.json").read_text())[file]
    times = np.array([seconds(row["timestamp"]) for row in rows])
    counts = np.array([int(row["value"]) for row in rows])
    return Series(name, times, counts, [(seconds(start), seconds(end) + STEP) for start, end in windows])


def dlqd_pages(binary: str, series: Series) -> list[float]:
    """Each count becomes that many dead letters of one cause, at random times within its step."""
    ends = np.repeat(series.times, series.counts)
    millis = np.sort((ends - STEP * np.random.default_rng(1).random(len(ends))) * 1000).astype(int)
    events = "".join(f'{{"type":"dead_letter","queue":"q","error":"failed","at":{at}}}\n' for at in millis.tolist())
    output = subprocess.check_output([binary, "backtest", "-", "--json"], input=events, text=True)
    return [seconds(alert["at"]) for alert in map(json.loads, output.splitlines()) if alert["page"]]


def record_pages(series: Series) -> list[float]:
    """Pages when 5, 15 or 45 minutes hold more than they did at any time in the 15 days up to an hour ago."""
    memory, delay = 15 * DAY // STEP, 3600 // STEP
    is_record = np.zeros(len(series.counts), bool)
    for steps in (1, 3, 9):
        sums = np.convolve(series.counts, np.ones(steps))[: len(series.counts)]
        records = sliding_window_view(np.pad(sums, (memory + delay, 0)), memory).max(axis=1)
        is_record |= sums > records[: len(sums)] + 3
    return [float(at) for at in series.times[is_record]]


def score(everything: list[Series], pages: list[list[float]]) -> dict[str, float]:
    found = other = 0
    for series, times in zip(everything, pages, strict=True):
        found += sum(any(start <= at <= end for at in times) for start, end in series.anomalies)
        for before, at in zip([0.0, *times], times, strict=False):
            is_counted = at - before > SAME_PAGE and at >= series.times[0] + WARM_UP
            other += int(is_counted and not any(start <= at <= end for start, end in series.anomalies))
    days = sum(float(series.times[-1] - series.times[0] - WARM_UP) for series in everything) / DAY
    labelled = sum(len(series.anomalies) for series in everything)
    return {"found": found, "labelled": labelled, "other_pages_per_day": round(other / days, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dlqd", help="the binary")
    parser.add_argument("benchmark", type=Path, help="the folder of the checkout")
    names = ["AAPL", "AMZN", "CRM", "CVS", "FB", "GOOG", "IBM", "KO", "PFE", "UPS"]
    parser.add_argument("--series", nargs="+", default=names, choices=names)
    args = parser.parse_args()
    everything = [load(args.benchmark, name) for name in args.series]
    ours = score(everything, [dlqd_pages(args.dlqd, series) for series in everything])
    print(json.dumps({"dlqd": ours, "record": score(everything, [record_pages(series) for series in everything])}))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Score alerts (NDJSON, as `dlqd backtest --json` prints them) against a truth.json."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from statistics import mean, median
from typing import Any

Record = dict[str, Any]
LATE = 30 * 60  # An incident that is not paged within this many seconds counts as missed.
GRACE = 15 * 60  # A page this soon after an incident ends is not a false one.


def seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def episodes(alerts: list[Record]) -> list[Record]:
    """One record per page: when it fired and resolved, and what it said after its last update."""
    found: list[Record] = []
    latest: dict[tuple[str, str | None], Record] = {}
    for alert in alerts:
        if alert["rule"] not in ("spike", "regression"):
            continue
        key = alert["queue"], alert.get("job_type")
        if alert["state"] == "firing":
            latest[key] = {"key": key, "fired": seconds(alert["at"]), "said": alert}
            found.append(latest[key])
        elif alert["state"] == "updated":
            latest[key]["said"] = alert
        else:
            latest[key]["resolved"] = seconds(alert["at"])
    return found


def score(truth: Record, alerts: list[Record]) -> Record:
    scored_from = seconds(truth["scored_from"])
    pages = [page for page in episodes(alerts) if page["fired"] >= scored_from]
    delays, lingering = [], []
    true_pages = right_blames = blamed = named = 0
    for incident in truth["incidents"]:
        start, end = seconds(incident["start"]), seconds(incident["end"])
        key = incident["queue"], incident["job_type"]
        own = [page for page in pages if page["key"] == key and start <= page["fired"] <= end + GRACE]
        delays.append(min([page["fired"] - start for page in own] + [LATE]))
        if not own:
            continue
        true_pages += len(own)
        lingering.append(min(own[-1].get("resolved", end + 2 * LATE) - end, 2 * LATE))
        named += all(word in (own[0]["said"].get("cause_title") or "") for word in incident["cause_words"])
        versions = [page["said"]["version"] for page in own if page["said"]["rule"] == "regression"]
        if incident["kind"] == "regression":
            right_blames += versions.count(incident["version"])
            blamed += incident["version"] in versions
    paged = max(len(lingering), 1)
    blames = sum(page["said"]["rule"] == "regression" for page in pages)
    days = (seconds(truth["to"]) - scored_from) / 86400
    return {
        "recall": round(sum(delay < LATE for delay in delays) / len(delays), 3),
        "median_delay_s": round(median(delays)),
        "mean_delay_s": round(mean(delays)),
        "false_pages_per_day": round((len(pages) - true_pages) / days, 2),
        "pages_per_incident": round(true_pages / paged, 2),
        "median_resolve_s": round(median(lingering or [2 * LATE])),
        "cause_named": round(named / paged, 3),
        "blame_recall": round(blamed / sum(i["kind"] == "regression" for i in truth["incidents"]), 3),
        "blame_precision": round(right_blames / max(blames, 1), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth", type=Path)
    parser.add_argument("alerts", type=Path)
    args = parser.parse_args()
    alerts = [json.loads(line) for line in args.alerts.read_text().splitlines()]
    print(json.dumps(score(json.loads(args.truth.read_text()), alerts)))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Score alerts (NDJSON, as `dlqd backtest --json` prints them) against a truth.json."""

import argparse
import json
import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import mean, median
from typing import Any

Record = dict[str, Any]
LATE = 30 * 60  # An incident that is not paged within this many seconds counts as missed.
GRACE = 15 * 60  # A page this soon after an incident ends is not a false one.


def seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


@dataclass
class Firing:
    """One alert from firing to resolution."""

    place: tuple[str, str]
    fired: float
    said: Record  # What it said after its last update.
    pages: int = 0  # How often it paged. An alert that joins an incident usually does not.
    ever_blamed: bool = False
    resolved: float = math.inf


def firings(alerts: list[Record]) -> list[Firing]:
    found: dict[str, Firing] = {}
    for alert in alerts:
        if alert["rule"] not in ("spike", "regression"):
            continue
        if alert["state"] == "firing":
            place = alert["queue"], alert["job_type"]
            found[alert["id"]] = Firing(place, seconds(alert["at"]), alert)
        firing = found[alert["id"]]
        firing.pages += alert["page"]
        firing.ever_blamed |= alert["rule"] == "regression"
        if alert["state"] == "resolved":
            firing.resolved = seconds(alert["at"])
        else:
            firing.said = alert
    return list(found.values())


def during(planted: Record, fired: list[Firing]) -> list[Firing]:
    """The firings on the job types of a planted problem, from its start until a little after its end."""
    start, end = seconds(planted["start"]), seconds(planted["end"])
    places = [tuple(place) for place in planted.get("job_types") or [(planted["queue"], planted["job_type"])]]
    return [firing for firing in fired if firing.place in places and start <= firing.fired <= end + GRACE]


def record_bursts(bursts: list[Record]) -> list[Record]:
    """The bursts that were larger than every earlier burst of their job type."""
    largest: dict[str, int] = {}
    records = []
    for burst in bursts:
        if burst["size"] > largest.get(burst["job_type"], 0):
            largest[burst["job_type"]] = burst["size"]
            records.append(burst)
    return records


def pages(fired: list[Firing]) -> int:
    return sum(firing.pages for firing in fired)


def score_incidents(incidents: list[Record], fired: list[Firing]) -> Record:
    delays, lingering = [], []
    true_pages = right_blames = blamed = named = 0
    for incident in incidents:
        start, end = seconds(incident["start"]), seconds(incident["end"])
        own = during(incident, fired)
        delays.append(min([firing.fired - start for firing in own] + [LATE]))
        if not own:
            continue
        true_pages += pages(own)
        lingering.append(min(own[-1].resolved - end, 2 * LATE))
        titles = [firing.said["cause_title"] or "" for firing in own]
        named += any(all(word in title for word in incident["cause_words"]) for title in titles)
        versions = [firing.said["version"] for firing in own if firing.said["rule"] == "regression"]
        if incident["kind"] == "regression":
            right_blames += versions.count(incident["version"])
            blamed += incident["version"] in versions
    paged = max(len(lingering), 1)
    blames = sum(firing.said["rule"] == "regression" for firing in fired)
    return {
        "recall": round(sum(delay < LATE for delay in delays) / len(delays), 3),
        "median_delay_s": round(median(delays)),
        "mean_delay_s": round(mean(delays)),
        "pages_per_incident": round(true_pages / paged, 2),
        "median_resolve_s": round(median(lingering or [2 * LATE])),
        "cause_named": round(named / paged, 3),
        "blame_recall": round(blamed / sum(incident["kind"] == "regression" for incident in incidents), 3),
        "blame_precision": round(right_blames / max(blames, 1), 3),
    }


def score_outages(outages: list[Record], fired: list[Firing]) -> Record:
    if not outages:
        return {}
    each = [during(outage, fired) for outage in outages]
    return {
        "outage_recall": round(mean(pages(own) > 0 for own in each), 3),
        "alerts_per_outage": round(mean(map(len, each)), 2),
        "pages_per_outage": round(mean(map(pages, each)), 2),
        "outages_ever_blamed": round(mean(any(firing.ever_blamed for firing in own) for own in each), 3),
    }


def score(truth: Record, alerts: list[Record]) -> Record:
    scored_from = seconds(truth["scored_from"])
    days = (seconds(truth["to"]) - scored_from) / 86400
    fired = [firing for firing in firings(alerts) if firing.fired >= scored_from]

    def outside(planted: list[Record], among: list[Firing]) -> list[Firing]:
        inside = {firing.said["id"] for problem in planted for firing in during(problem, among)}
        return [firing for firing in among if firing.said["id"] not in inside]

    unplanted = outside(truth["incidents"] + truth["outages"], fired)
    false = outside(record_bursts(truth["bursts"]), unplanted)
    return {
        **score_incidents(truth["incidents"], fired),
        **score_outages(truth["outages"], fired),
        "false_pages_per_day": round(pages(false) / days, 2),
        "record_burst_pages_per_day": round((pages(unplanted) - pages(false)) / days, 2),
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

"""Runs Afterrun, MLflow and Phoenix in turn on one seeded workload, and prints the table."""

import argparse
from pathlib import Path

from benchmarks.ingest import contenders, growth, shapes
from benchmarks.ingest.race import race
from benchmarks.namespace import restart_without_network

_PARTS = {
    "growth": growth.growth,
    "retention": growth.retention,
    "scattered": lambda: growth.retention(oldest=3600, kept=1800),
    "small": shapes.small_requests,
    "delay": shapes.delay,
    "long": shapes.long_traces,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ingest", description=__doc__)
    parser.add_argument("--peers", type=Path, default=".peers", help="Where they are installed.")
    parser.add_argument("--alone", action="store_true", help="Leave the peers out.")
    parser.add_argument("--requests", type=int, default=600, help="For Afterrun, of 510 spans.")
    parser.add_argument("--part", choices=_PARTS, help="Measure this instead, on Afterrun alone.")
    options = parser.parse_args()
    if options.part:
        return _PARTS[options.part]()
    peers = [] if options.alone else contenders.peers(options.peers.resolve())
    for peer in peers:
        contenders.install(peer)
    restart_without_network()
    sizes = sorted({options.requests, *(peer.requests for peer in peers[:1])})
    return race(list(map(contenders.afterrun, sizes)), peers)


main()

"""Runs Afterrun and its peers in turn on two seeded workloads, and prints the tables."""

import argparse
from pathlib import Path

from benchmarks.ingest import contenders, growth, shapes
from benchmarks.ingest.race import race
from benchmarks.ingest.workloads import PRODUCTION, UNIFORM
from benchmarks.namespace import restart_without_network

_PEERS = ["mlflow", "phoenix"]
_WORKLOADS = {one.name: one for one in (PRODUCTION, UNIFORM)}
_PARTS = {
    "growth": growth.growth,
    "retention": growth.retention,
    "scattered": lambda: growth.retention(oldest=3600, kept=1800),
    "small": shapes.small_requests,
    "delay": shapes.delay,
    "overload": shapes.overload,
    "long": shapes.long_traces,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ingest", description=__doc__)
    parser.add_argument("--peers", type=Path, default=".peers", help="Where they are installed.")
    parser.add_argument(
        "--beside", nargs="*", choices=_PEERS, default=_PEERS[:1], help="The peers to measure."
    )
    parser.add_argument("--workload", choices=_WORKLOADS, help="Measure only this one.")
    parser.add_argument("--requests", type=int, help="For Afterrun, of about 512 spans.")
    parser.add_argument("--part", choices=_PARTS, help="Measure this instead, on Afterrun alone.")
    options = parser.parse_args()
    if options.part:
        return _PARTS[options.part]()
    every = contenders.peers(options.peers.resolve())
    peers = [peer for peer in every if peer.name.split()[0].lower() in options.beside]
    for peer in peers:
        contenders.install(peer)
    restart_without_network()
    for name in [options.workload] if options.workload else _WORKLOADS:
        race(_WORKLOADS[name], options.requests or _WORKLOADS[name].requests, peers)
    return None


main()

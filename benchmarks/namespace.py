"""Cuts a benchmark off from the network.

Phoenix would listen on every interface, and Ray would look for a cloud's metadata service.
"""

import os
import sys


def restart_without_network():
    """Restart this program in a network namespace that has only loopback."""
    if not os.environ.get("BENCHMARK_IN_NAMESPACE"):
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        variables = os.environ | {"BENCHMARK_IN_NAMESPACE": "1"}
        os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *inside], variables)

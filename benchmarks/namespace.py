"""Phoenix listens on every interface, and Ray looks for a cloud."""

import os
import sys


def leave_the_network():
    """Starts this program again, where loopback is the only network."""
    if not os.environ.get("BENCHMARK_IN_NAMESPACE"):
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        variables = os.environ | {"BENCHMARK_IN_NAMESPACE": "1"}
        os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *inside], variables)

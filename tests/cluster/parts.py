"""An S3 server and a Ray cluster. Start them only where loopback is the only network."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil
from pyarrow import fs

BUCKET = "afterrun"
# Given to commands alone: the cluster's nodes have to get them from those.
S3_VARIABLES = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
    "AWS_REGION": "us-east-1",
}


def stay_at_home(folder):
    """By default, Ray and the AWS clients ask a cloud's metadata service where they are."""
    outward = [name for name, state in psutil.net_if_stats().items() if state.isup and name != "lo"]
    assert not outward, "this must run in a network namespace of its own"
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        HOME=str(folder), AWS_EC2_METADATA_DISABLED="true", RAY_USAGE_STATS_ENABLED="0"
    )


@contextmanager
def s3_server(folder):
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=20", "-master.peers=none"),
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | S3_VARIABLES, stdout=log, stderr=log) as server,
    ):
        try:
            _make_bucket(folder)
            yield server
        finally:
            server.kill()


def _make_bucket(folder):
    files = fs.S3FileSystem(
        access_key=S3_VARIABLES["AWS_ACCESS_KEY_ID"],
        secret_key=S3_VARIABLES["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=S3_VARIABLES["AWS_ENDPOINT_URL"],
        region=S3_VARIABLES["AWS_REGION"],
        allow_bucket_creation=True,
    )
    for _ in range(300):
        try:
            socket.create_connection(("127.0.0.1", 8333)).close()
            files.create_dir(BUCKET)
            with files.open_output_stream(f"{BUCKET}/first") as file:  # first writes must not race
                file.write(b"." * 100_000)
            return
        except OSError:
            time.sleep(0.2)
    raise TimeoutError((folder / "log").read_text()[-3000:])


@contextmanager
def ray_cluster():
    """Two nodes of one CPU each."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        size = {"num_cpus": 1, "object_store_memory": 300 * 2**20}
        # Ray can take a minute to see that a node is dead. Here it never does, so no test races it.
        unaware = {"health_check_failure_threshold": 10**6}
        cluster.add_node(**size, include_dashboard=False, _system_config=unaware)
        cluster.add_node(**size)
        yield cluster
    finally:
        cluster.shutdown()

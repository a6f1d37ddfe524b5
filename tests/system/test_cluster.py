"""Runs tests/cluster where loopback is the only network, since Ray looks for others."""

import shutil
import subprocess
import sys

from helpers import ROOT
from lakes import need, need_scale

ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_collectors_graders_and_trials_on_s3_and_ray():
    need_scale("ray")
    need(shutil.which("weed"), "SeaweedFS's `weed`")
    is_allowed = shutil.which("unshare") and not subprocess.run([*ALONE, "true"]).returncode
    need(is_allowed, "a network namespace: `unshare` and `ip`")
    inside = [sys.executable, "-m", "pytest", "-n0", "-q", "tests/cluster/inside.py"]
    ran = subprocess.run([*ALONE, *inside], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr

"""A Ray head that declares 3 GPUs, and a node that declares 5. Neither has one."""

import sys
from pathlib import Path

from clusters.network import ADDRESSES
from filterloop.privacy import NO_USAGE_REPORTS
from shell import wait_for

ADDRESS = f"{ADDRESSES['head']}:6379"
_RAY = Path(sys.executable).with_name("ray")
_QUICK_TO_MISS_A_NODE = '{"health_check_period_ms": 1000, "health_check_failure_threshold": 5}'


def start_ray(network, temporary):
    """`temporary` has to be short, since sockets are in it. Returns the `compute` settings that use the cluster."""
    head = [
        "--head",
        "--include-dashboard=false",
        f"--temp-dir={temporary}",
        f"--system-config={_QUICK_TO_MISS_A_NODE}",
    ]
    _start(network, "head", 3, *head)
    _start(network, "node-b", 5, f"--address={ADDRESS}")
    return {"launcher": "ray", "ray_address": ADDRESS}


def _start(network, name, gpus, *options):
    resources = [f"--num-gpus={gpus}", "--num-cpus=1", "--object-store-memory=100000000"]
    command = [_RAY, "start", "--block", f"--node-ip-address={ADDRESSES[name]}", *resources, *options]
    network.start(name, *command, PYTHONUNBUFFERED="1", **NO_USAGE_REPORTS)
    log = network.folder / f"{name}-ray.log"
    wait_for(lambda: "block forever" in log.read_text(), seconds=300)

"""A Ray cluster of several nodes on this host."""

import contextlib
import socket
import time

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

NODE = {"num_cpus": 1, "object_store_memory": 200 << 20}
QUICK_TO_NOTICE_DEATHS = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


@contextlib.contextmanager
def two_nodes(**node):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start Ray only where there is nothing but loopback"
    head = NODE | node | {"include_dashboard": False, "_system_config": QUICK_TO_NOTICE_DEATHS}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**NODE | node)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def here():
    return ray.get_runtime_context().get_node_id()


def nodes():
    """The driver's first."""
    return sorted((node["NodeID"] for node in ray.nodes() if node["Alive"]), key=lambda node: node != here())


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@ray.remote
def _call(function, *arguments):
    return function(*arguments)


def start_on(node, function, *arguments):
    return _call.options(**on(node)).remote(function, *arguments)


def run_on(node, function, *arguments):
    return ray.get(start_on(node, function, *arguments), timeout=90)


def eventually(condition, patience=30):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)

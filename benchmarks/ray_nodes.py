"""A real Ray cluster on loopback: a head with no CPUs, and worker nodes with one each.

It lives in a process of its own, as Ray reads its settings from the environment when it is imported.
"""

import os
import secrets
import subprocess
import sys
import tempfile

from forge.runs.ray.connection import LOOPBACK_ONLY, without_api_server


class Nodes:
    """`env` is what a driver needs to join, and `node_env` is added on the nodes alone."""

    def __init__(self, workers, node_env=None):
        self.folder = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self.env = LOOPBACK_ONLY | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": self.folder.name,
            "RAY_worker_niceness": "0",  # At its usual 15, any other work on the machine starves them.
        }
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | self.env | (node_env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid
        self.address = self._order("address")
        for _ in range(workers):
            self.add()

    def add(self):
        """Gives the new node's id."""
        return self._order("add")

    def kill(self, node):
        self._order(f"kill {node}")

    def _order(self, line):
        print(line, file=self._process.stdin, flush=True)
        for answer in self._process.stdout:
            if answer.startswith("= "):
                return answer[2:].strip()
        raise RuntimeError("the Ray cluster ended")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self.folder.cleanup()


def _serve():
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    try:
        with without_api_server():
            quick_to_notice = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
            cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick_to_notice)
        for order, *names in map(str.split, sys.stdin):
            answer = cluster.address
            if order == "add":
                node = cluster.add_node(num_cpus=1)
                answer, nodes[node.node_id] = node.node_id, node
            elif order == "kill":
                cluster.remove_node(nodes.pop(names[0]), allow_graceful=False)
            print("=", answer, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _serve()

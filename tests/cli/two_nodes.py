"""Start a two-node Ray cluster on loopback, print its address, and stop when the input ends."""

import os
import sys
from unittest import mock

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Without this, Ray finds its own address by opening a socket toward a public name server.
assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "resources": {"TPU": 0}}

# Even with the dashboard and usage reporting off, Ray's API server asks the clouds' metadata
# addresses where it is running. Jobs do not need that server.
with mock.patch.object(Node, "start_api_server"):
    cluster = Cluster()
    try:
        cluster.add_node(**NODE, include_dashboard=False, no_monitor=True)
        cluster.add_node(**NODE)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()

"""The relay, a process that connects one node's ranks of a group to their coordinator.

The node's first rank starts the relay, and the relay ends with the group. It is a separate process
so that no rank carries gRPC across a fork, and so that it can report a rank that has died or holds
the GIL. `node` watches the group's page. `mm_client` and `etcd_client` reach the coordinator.
"""

"""The process that speaks for one node's ranks of one group.

The node's first rank starts it, and it ends with the group. It is a process so that no rank has
gRPC or a socket to carry across a fork, and so that it can report a rank that has died or holds
the GIL. `node` watches the page. `mm_uplink` and `etcd_uplink` are its two ways to a coordinator.
"""

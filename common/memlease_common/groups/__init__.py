"""The parts of a group that ranks, relays and the daemon all use.

The ranks of one node synchronise through a shared-memory `page`, a file that `page_files` creates,
lists and removes. `protocol` has the limits and the failure messages. `discovery` tells a job's
nodes the port of their coordinator.
"""

"""Barriers and small collectives between processes. None of them needs a daemon.

The ranks of one node synchronise through a page of shared memory, which `memlease_common.groups`
defines. A group on several nodes also has a relay on each node, which is a process that joins the
page and represents the node's ranks to the coordinator.

    group            `Group`, the public object
    member           one rank's side of the protocol on the page
    launchers        finds the job, rank and size for `Group.from_env`
    barrier          MegEngine's `group_barrier`, which calls a server and uses no page
    reporting        tells the daemon, if one runs, that a barrier has broken
    barrier_stream   the stream on which `group_barrier` calls that server
"""

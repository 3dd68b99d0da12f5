"""The client's side of one lease.

From the top down:

    hold         a resource of the lease, which is released when its object is collected
    session      the lease as a whole: its heaps and caches, and its answers to reclaim requests
    calls        makes each call take effect exactly once
    channel      the connection to the daemon, which reconnects after a restart
    hold_table   what the client holds, for reconciling with a restarted daemon
    endpoint     connects to a runtime directory, and starts a private daemon there
    jobs         runs deferred work, such as a finaliser's, on a helper thread

`inheritance` keeps shared memory alive for forked children, `lock_file` shows the daemon that the
process is alive, `process` describes the process to the daemon, and `room` computes how much more
the lease may allocate.
"""

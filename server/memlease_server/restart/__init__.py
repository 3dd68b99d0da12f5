"""Keeps leases and buffers across a restart of the daemon.

Memory exists for as long as some process has a descriptor of it. While the daemon is down, the
descriptors are held by clients and by the store in `memlease_server.descriptor_store`.

catalogue         the SQLite file that records the daemon's state
catalogue_writer  keeps the catalogue up to date, and restores the state from it at start-up
swap_footers      copies buffers' records into their swap files, in case the catalogue is lost
supervisor        the parent process that stores descriptors and restarts the daemon
shutdown          saves the buffers to disk before the daemon stops
migration         moves the files of an earlier release to their current directories
recovered_leases  tracks the restored leases until their clients reconnect or exit
exits             detects that a process has exited
lock_files        detects whether a lease's process, or a forked child of it, is still running
receivers         detects whether any process could still receive a buffer that was sent
"""

"""Tables of small values, which clients put, get and delete without calling the daemon.

A table is a directory and some slabs. Each of them is a buffer, so the core charges, swaps, saves
and recovers them. The daemon reads their contents as untrusted input.

    registry     decides which tenants have a table, and brackets each call that uses a name
    table        moves one tenant's names between its directory and the core
    saved_names  keeps on disk the names of the values that could outlast the directory
    deleted      finds the values that are deleted, but that clients still view
    entries      decides which buffers a table can hold, and converts them to entries
    slabs        creates, fills and frees one table's slabs
"""

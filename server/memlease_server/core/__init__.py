"""The daemon's state and decisions, with no I/O and no clock.

The inputs are calls, the time and the outcomes of actions, and the outputs are actions. Each module
imports only the modules listed above it:

    scheduler    runs operations, which are coroutines that await actions
    events       the log of recent events
    rounds       the rules of a barrier's round
    barriers     named barriers
    coordinator  a group's rounds across nodes
    model        pools, segments, leases, holds and buffers
    actions      the I/O that the core can request
    reclaim      asks clients to release memory
    segments     creates, caches and destroys physical memory
    explain      writes out-of-memory errors
    tiers        obtains memory in a tier
    snapshots    copies to disk the buffers that would not outlast the daemon
    moves        locks, moves and frees buffers
    requests     a request's limits, and its place in the queue
    eviction     makes room from idle heaps, buffers and regions
    pressure     obtains memory on a device, making room or waiting if necessary
    holds        grants and releases holds
    names        finds, publishes and deletes buffers
    transit      keeps a buffer alive on its way to another process
    quotas       applies the config file's rules for tenants
    buffers      creates, opens, reads and writes buffers
    regions      records regions, and stores their contents
    leases       opens and ends leases, and grants heap memory
    records      converts the state to the catalogue's records
    recovery     restores the state from those records
"""

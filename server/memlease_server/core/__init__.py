"""The daemon's decisions, with no I/O and no clock.

Calls, the time and the outcomes of actions go in; actions come out. Each module uses only those
above it:

    scheduler   runs operations, which are coroutines that await actions
    events      what has happened, for those who watch
    model       the books, and the legal changes of state
    actions     what the core can have done
    asks        asking clients for memory
    segments    taking, caching and destroying physical memory
    explain     out-of-memory errors
    tiers       room in the tiers
    snapshots   copies on disk, for memory that would not outlast the daemon
    moves       a buffer's lock, its move to a tier, and its end
    requests    what stands between a request and its memory
    relief      taking memory from those who do not need it now
    pressure    making room, and waiting for it
    quotas      what the config file says of tenants
    holds       what a lease has, and giving it back
    names       finding, publishing and deleting buffers
    buffers     creating, opening, reading and writing them
    regions     marks and copies of heaps that sleep
    leases      opening and ending, and heaps
    records     the books as the catalogue keeps them
    recovery    the books from those records, and what is lost
    audit       recomputes every total

`barriers` and `group` stand apart, and need no more than the scheduler.
"""

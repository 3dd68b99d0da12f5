"""One process's standing with the daemon. Private.

A `session` keeps each `hold` and answers the daemon. Its `line` carries the calls, through a
restart too, for which the `ledger` says what is held. The `jobs` does what must not block.
`inheritance` keeps memory for forked children, and the `lock_file` shows the daemon who lives.
"""

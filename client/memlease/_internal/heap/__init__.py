"""The proxy allocator. Private.

client/native keeps the books of a heap. `growth` asks the daemon for memory and gives it back,
by its own rule or by one of `plans`. `gpu` adds streams. `backings` puts the memory behind
addresses, and `sleep` takes it all away and restores it. What users see is a `block`.
"""

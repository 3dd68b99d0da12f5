"""The proxy allocator. Private.

client/native keeps the books of a heap. `growth` asks the daemon for memory and gives it back,
`backings` puts that memory behind addresses, and `sleep` takes it all away and restores it.
"""

"""What the client and the daemon both use. Nothing in this package is a public Python API.

v1          the generated messages of the protocol
transport   the call interface, over the local socket or gRPC
wire        the protocol's limits, and its packets
layout      validates a buffer's layout
table       the directory and the slabs of a table of small values, in C++
drivers     CUDA, host pages, swap files, and copies between them
groups      a group's shared page, and finding its coordinator
errors      the exceptions, and their form on the wire
units       parses and formats sizes and durations
devices     parses device names
quota       parses quotas
policy      MXNet's pool settings
users       converts user names to tenants
network     addresses, tokens and TLS for TCP
runtime     finds the runtime directory, and starts a private daemon
tasks       runs work on a helper thread, and cancels it
deadline    limits every wait inside a call
signals     tells a signal handler's exception from any other
finalisers  keeps the program's finalisers off helper threads, in C++
files       tells whether a file has changed
fork        lists what a fork does
lease_locks says which views a forked child has inherited
registry    a weak dictionary that is safe against other threads
"""

"""`python -m memlease_server` is the `memlease` command."""

from memlease_server.cli import main

main()

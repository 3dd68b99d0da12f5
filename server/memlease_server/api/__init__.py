"""The daemon's API, which is served over the local socket and over gRPC.

`local_server` and `grpc_server` pass each request to `service.Service`. It identifies the caller
and runs a handler from `memory`, `listing`, `regions`, `quotas`, `barrier`, `stats` or `history` in
the core. `lease_stream` handles a lease's stream on either transport.
"""

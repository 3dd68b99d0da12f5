"""The daemon's API, which is served over the local socket and over gRPC.

`local_server` and `grpc_server` pass each request to `service.Service`. It identifies the caller
and runs a handler from `memory`, `regions`, `quotas`, `barrier` or `stats` in the core.
`lease_stream` handles a lease's stream on either transport.
"""

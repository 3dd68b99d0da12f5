"""One API behind two doors.

`local` and `grpc_door` turn bytes into calls on a `service.Service`, which finds the caller's
lease and runs a handler from `memory`, `barrier` or `stats` in the core.
"""

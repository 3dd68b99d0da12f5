"""One API behind two doors.

`local` and `grpc_door` turn bytes into calls on a `service.Service`, which finds the caller's
lease and runs a handler in the core: from `memory`, `regions`, `quotas`, `barrier` or `stats`.
"""

"""The memlease daemon and command line. Nothing in this package is a public Python API.

cli               the `memlease` command
daemon            assembles the daemon, runs it and shuts it down
api               the servers, and the handlers of their calls
core              the accounting and the policies, which do no I/O
engine            runs the core on the event loop, and performs its actions on the backends
backends          allocate and copy host, GPU, pinned and disk memory
tables            the tables through which clients share small values without a call
history           the events that explain a failure afterwards
restart           keeps leases and buffers across a restart
relay             joins this machine's ranks to a group that spans machines
mm_server         a coordinator process that serves only barriers
config            the daemon's settings
tenants           tenants' quotas and priorities, as the settings and the command line write them
machine           finds this machine's devices and tiers
runtime_dir       locks and protects the runtime directory
descriptor_store  the connection to systemd or the supervisor
batch_jobs        removes the files of batch jobs that have ended
metrics           Prometheus metrics
logs              the log's formats
linux             system calls that some builds of Python lack
"""

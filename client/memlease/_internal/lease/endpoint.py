"""Finding the daemon's runtime directory, connecting to it, and starting a private daemon."""

import contextlib
import select
from pathlib import Path

from memlease_common import runtime
from memlease_common.deadline import Wait
from memlease_common.errors import DaemonUnavailableError
from memlease_common.transport import Check, Transport, may_use_grpc
from memlease_common.transport.local import LocalTransport

_STARTUP_SECONDS = 120.0  # A new daemon creates a CUDA context on every GPU.


class Endpoint:
    """A daemon's runtime directory: the one given, or else the system's or the user's."""

    def __init__(self, given: Path | None, *, use_grpc: bool) -> None:
        self.directory = given or runtime.find_daemon() or runtime.user_runtime_dir()
        self._is_private = not given and self.directory != runtime.SYSTEM_RUNTIME_DIR
        self._use_grpc = use_grpc

    def connect(self) -> tuple[Transport, LocalTransport]:
        """Return the transport for calls and the one for descriptors. It never waits."""
        local = LocalTransport(self.directory)
        local.reach(0)
        if self._use_grpc and may_use_grpc():
            from memlease_common.transport.grpc_transport import GrpcTransport

            return GrpcTransport(self.directory, local), local
        return local, local

    def ensure_daemon(self, check: Check) -> None:
        """Start a private daemon unless one is listening, and wait until it is ready.

        It does nothing if the daemon is not this client's to start.
        """
        if not self._is_private:
            return
        wait, log, exited = Wait(_STARTUP_SECONDS, check), self.directory / "log", None
        with contextlib.ExitStack() as stack:
            local = stack.enter_context(contextlib.closing(LocalTransport(self.directory)))
            while True:
                with contextlib.suppress(DaemonUnavailableError):
                    local.reach(0)
                    return
                # While the lock is held, another daemon is starting or stopping.
                if not runtime.is_locked(self.directory):
                    if exited is None:
                        pipe = stack.enter_context(runtime.start_private_daemon(self.directory))
                        exited = select.poll()
                        exited.register(pipe)
                    elif exited.poll(0):
                        break
                if not wait.pause(0.01):
                    raise DaemonUnavailableError(
                        f"the private daemon has not started in {wait.seconds:.0f} s: "
                        f"try again, or see {log}"
                    )
        last = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        raise DaemonUnavailableError(
            f"the private daemon did not start: {''.join(last)}. See {log}"
        )

"""What the fuzzer feeds: run this under atheris with `make fuzz`. The unit tests feed it too."""

import contextlib
import socket
import sys


def parsers(data):
    from memlease_common.devices import parse_device
    from memlease_common.errors import InvalidArgumentError
    from memlease_common.units import parse_size

    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(InvalidArgumentError):
        size = parse_size(text)
        assert size >= 0 and parse_size(str(size)[:30]) <= size
    with contextlib.suppress(InvalidArgumentError):
        assert parse_device(text).ordinal >= 0


def decoder(data):
    """Cuts the data into packets at each 0xFF, and reads them as the daemon does."""
    from google.protobuf.message import DecodeError

    from memlease.v1.local_pb2 import LocalRequest
    from memlease_common import wire
    from memlease_common.errors import InvalidArgumentError
    from memlease_common.layout import check_layout

    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, contextlib.suppress(InvalidArgumentError, DecodeError):
        receiver = wire.Receiver(theirs, descriptors=False)
        for packet in filter(None, data.split(b"\xff")):
            ours.send(packet)
            if (message := receiver.receive([])) is not None:
                envelope = LocalRequest.FromString(message)
                request = wire.METHODS["CreateBuffer"].request.FromString(envelope.body)
                check_layout(request.layout, request.size_bytes)


def feed(data):
    parsers(data)
    decoder(data)


if __name__ == "__main__":
    import atheris

    feed(b"")
    atheris.instrument_all()  # Its import hook cannot see through an editable install's loader.
    atheris.enabled_hooks.add("RegEx")
    atheris.Setup(sys.argv, feed)
    atheris.Fuzz()

"""Opens a GPU buffer through its legacy CUDA IPC handle, without importing memlease.

Any CUDA program can do the same. Put the buffer with `ipc="legacy"`, and pipe the JSON response of
ExportIpcHandle into this program:

    grpcurl -plaintext -d '{"name": "frame"}' "unix://$MEMLEASE_ADDRESS/grpc.sock" \\
        memlease.v1.MemoryService/ExportIpcHandle | python examples/open_ipc_handle.py
"""

import base64
import json
import os
import sys


def main() -> None:
    # Protobuf's JSON encodes 64-bit numbers as strings, and omits fields whose value is zero.
    export = json.load(sys.stdin)
    offset, size = int(export.get("offsetBytes", 0)), int(export.get("sizeBytes", 0))
    os.environ["CUDA_VISIBLE_DEVICES"] = export["deviceUuid"]  # The buffer's GPU becomes device 0.

    import cupy

    base = cupy.cuda.runtime.ipcOpenMemHandle(base64.b64decode(export["handle"]))
    try:
        memory = cupy.cuda.UnownedMemory(base + offset, size, owner=None, device_id=0)
        array = cupy.ndarray(size, "uint8", cupy.cuda.MemoryPointer(memory, 0))
        print(f"{size} bytes, starting with {array[:8].get().tolist()}")
    finally:
        # The daemon cannot track open IPC handles, so close this one before the buffer is deleted.
        cupy.cuda.runtime.ipcCloseMemHandle(base)


if __name__ == "__main__":
    main()

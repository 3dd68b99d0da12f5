"""Opens a GPU buffer by its legacy IPC handle, as any CUDA program can: with no memlease import.

Put the buffer with `ipc="legacy"`, and give this the JSON that ExportIpcHandle answers with:

    grpcurl -plaintext -d '{"name": "frame"}' "unix://$MEMLEASE_ADDRESS/grpc.sock" \\
        memlease.v1.MemoryService/ExportIpcHandle | python examples/open_ipc_handle.py
"""

import base64
import json
import os
import sys


def main() -> None:
    # Protobuf JSON has 64-bit numbers as text, and omits zeros.
    export = json.load(sys.stdin)
    offset, size = int(export.get("offsetBytes", 0)), int(export.get("sizeBytes", 0))
    os.environ["CUDA_VISIBLE_DEVICES"] = export["deviceUuid"]  # Makes that GPU device 0.

    import cupy

    base = cupy.cuda.runtime.ipcOpenMemHandle(base64.b64decode(export["handle"]))
    try:
        memory = cupy.cuda.UnownedMemory(base + offset, size, owner=None, device_id=0)
        array = cupy.ndarray(size, "uint8", cupy.cuda.MemoryPointer(memory, 0))
        print(f"{size} bytes, starting with {array[:8].get().tolist()}")
    finally:
        # The daemon cannot see who has a handle open. Close it before the buffer is deleted.
        cupy.cuda.runtime.ipcCloseMemHandle(base)


if __name__ == "__main__":
    main()

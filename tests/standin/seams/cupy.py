"""Carries CuPy's CUDA runtime calls to the stand-in driver.

CuPy links the runtime statically, and the runtime works only over a real driver. But CuPy's
modules reach it through the Cython function table of one module, which they read as they are
imported. Entries that are replaced before then lead to cupy.cpp instead. The others lead to the
real runtime, and raise.
"""

import ctypes
import importlib

from .. import build

C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}
IPC_HANDLE_BYTES = 64
LAZY_ENABLE_PEER_ACCESS = 1


def install(_spec):
    runtime = importlib.import_module("cupy_backends.cuda.api.runtime")
    seam = ctypes.PyDLL(str(build.cupy_seam()))
    seam.attach(ctypes.py_object(runtime))

    get_signature = _function(ctypes.pythonapi, "PyCapsule_GetName", ctypes.c_char_p)
    set_pointer = _function(ctypes.pythonapi, "PyCapsule_SetPointer", ctypes.c_int)
    for name, capsule in runtime.__pyx_capi__.items():
        replacement = getattr(seam, f"cupy_{name}", None)
        if replacement is None:
            continue
        set_pointer(ctypes.py_object(capsule), replacement)
        # Python's callers do not go through the table.
        if hasattr(runtime, name):
            signature = get_signature(ctypes.py_object(capsule)).decode()
            setattr(runtime, name, _python_form(seam, name, signature))

    _install_ipc(runtime, seam)
    # Where NVRTC is installed, it crashes over this driver.
    importlib.import_module("cupy_backends.cuda.libs.nvrtc").compileProgram = _refuse_to_compile


def _refuse_to_compile(*_):
    raise NotImplementedError("the stand-in driver runs no kernels")


def _function(library, name, result):
    function = library[name]  # a private copy, unlike an attribute
    function.restype = result
    return function


def _python_form(seam, name, signature):
    """A callable for a signature such as "int (intptr_t, int __pyx_skip_dispatch)"."""
    result, _, parameters = signature.removesuffix(")").partition("(")
    function = _function(seam, f"cupy_{name}", C_TYPES.get(result.strip(), ctypes.py_object))
    types = [C_TYPES[text] for text in parameters.split(", ") if text in C_TYPES]

    def call(*arguments):
        if len(arguments) != len(types):
            raise TypeError(f"over the stand-in, {name}() takes exactly {len(types)} arguments")
        values = [c_type(value) for c_type, value in zip(types, arguments, strict=True)]
        skip_dispatch, optional_arguments = 0, None
        return function(*values, skip_dispatch, optional_arguments)

    return call


def _install_ipc(runtime, seam):
    """These have no entries in the table, since only Python calls them."""
    open_handle = _function(seam, "cupy_ipcOpenMemHandle", ctypes.c_ssize_t)

    def ipc_open(handle, flags=LAZY_ENABLE_PEER_ACCESS):
        if not isinstance(handle, bytes) or len(handle) != IPC_HANDLE_BYTES:
            raise TypeError(f"an IPC handle is {IPC_HANDLE_BYTES} bytes")
        return open_handle(handle, flags)

    runtime.ipcOpenMemHandle = ipc_open
    for name in ("ipcGetMemHandle", "ipcCloseMemHandle"):
        setattr(runtime, name, _python_form(seam, name, "PyObject *(intptr_t)"))

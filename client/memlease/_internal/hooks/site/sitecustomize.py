"""Installing each hook that MEMLEASE_HOOKS names, just after its framework is imported.

`memlease run` puts this directory on PYTHONPATH. memlease itself is not imported until a framework
is. Any Python may run this file, including an old one in which memlease is not installed.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

# For each hook, its framework and the module that installs it.
_HOOKS = {
    "cupy": ("cupy", "memlease.cupy"),
    "diffusers": ("diffusers", "memlease.huggingface"),
    "numpy": ("numpy", "memlease.numpy"),
    "torch": ("torch", "memlease._internal.hooks.torch_cuda"),
    "torch_cpu": ("torch", "memlease._internal.hooks.torch_host"),
    "transformers": ("transformers", "memlease.huggingface"),
}
_NAMES = os.environ.get("MEMLEASE_HOOKS", "").split(",")
_CHOSEN = [_HOOKS[name] for name in _NAMES if name in _HOOKS]


class _ImportWatcher:
    """An import finder that installs a framework's hooks once the framework has loaded."""

    def __init__(self, wanted):
        self._wanted = wanted
        self._imported = []
        self._in_memlease = False

    def find_spec(self, name, path=None, target=None):
        if name != "memlease" and name not in self._wanted:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            self._wrap_loader(name, spec.loader)
        return spec

    def _wrap_loader(self, name, loader):
        execute = loader.exec_module

        def execute_then_install(module):
            if module.__name__ != name:  # One loader may serve a whole archive.
                return execute(module)
            if name == "memlease":  # memlease imports NumPy, so that hook must wait.
                self._in_memlease = True
            try:
                execute(module)
            finally:
                self._in_memlease &= name != "memlease"
            if name != "memlease":
                self._imported.append(name)
            while self._imported and not self._in_memlease:
                _install(self._imported.pop())
            return None

        loader.exec_module = execute_then_install


def _install(name):
    if "memlease_server" in sys.modules:  # This is memlease's own daemon or command line.
        return
    if "memlease" not in sys.modules and not importlib.util.find_spec("memlease"):
        message = "memlease run: %s has no memlease, so %s keeps its own allocator\n"
        sys.stderr.write(message % (sys.executable, name))
        return
    for framework, module in _CHOSEN:
        if framework == name:
            importlib.import_module(module).install()


def _start():
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    try:  # Run the sitecustomize module that this one shadows, if there is one.
        shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if shadowed and shadowed.loader:
            module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(shadowed)
            shadowed.loader.exec_module(module)
    finally:
        wanted = {framework for framework, _ in _CHOSEN}
        sys.meta_path.insert(0, _ImportWatcher(wanted))
        for name in wanted & set(sys.modules):  # A .pth file has imported the framework already.
            _install(name)


_start()

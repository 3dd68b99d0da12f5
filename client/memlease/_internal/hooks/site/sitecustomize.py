"""Installs each hook that MEMLEASE_HOOKS names, just after its framework is imported.

`memlease run` puts this folder on PYTHONPATH. Until then it costs a program nothing. Any Python
may run this file, also an old one that has no memlease.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

# By hook: the framework, and the module that installs it.
_HOOKS = {
    "cupy": ("cupy", "memlease.cupy"),
    "numpy": ("numpy", "memlease.numpy"),
    "torch": ("torch", "memlease._internal.hooks.torch_cuda"),
    "torch_cpu": ("torch", "memlease._internal.hooks.torch_host"),
}
_NAMES = os.environ.get("MEMLEASE_HOOKS", "").split(",")
_CHOSEN = [_HOOKS[name] for name in _NAMES if name in _HOOKS]


class _Watcher:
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
            self._follow(name, spec.loader)
        return spec

    def _follow(self, name, loader):
        execute = loader.exec_module

        def execute_then_install(module):
            if module.__name__ != name:  # One loader may serve a whole archive.
                return execute(module)
            if name == "memlease":  # It imports NumPy, whose hook has to wait for it.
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
    if "memlease_server" in sys.modules:  # The daemon, or a command, that the program has started.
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
    try:
        hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if hidden and hidden.loader:
            module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(module)
    finally:
        wanted = {framework for framework, _ in _CHOSEN}
        sys.meta_path.insert(0, _Watcher(wanted))
        for name in wanted & set(sys.modules):  # A .pth file has imported it.
            _install(name)


_start()

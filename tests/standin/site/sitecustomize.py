"""Installs a library's seam just before that library is imported, and costs nothing until then."""

import os
import sys
from importlib.machinery import PathFinder

SITE = os.path.dirname(os.path.abspath(__file__))
TESTS = os.path.dirname(os.path.dirname(SITE))


class SeamFinder:
    """Acts when the module is executed, not when it is found: programs also just probe for it."""

    def find_spec(self, name, path=None, target=None):
        if name not in ("cupy", "torch"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def install_then_execute(module):
            import_seam(name).install(spec)
            execute(module)

        spec.loader.exec_module = install_then_execute
        return spec


def import_seam(name):
    if "standin" not in sys.modules:
        load(PathFinder.find_spec("standin", [TESTS]))
    return __import__(f"standin.seams.{name}", fromlist=["install"])


def load(spec):
    from importlib.util import module_from_spec

    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def load_shadowed_sitecustomize():
    others = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(SITE)]
    if spec := PathFinder.find_spec("sitecustomize", others):
        load(spec)


sys.meta_path.insert(0, SeamFinder())
load_shadowed_sitecustomize()

"""Environments under build/ for the peers that cannot share ours."""

import shutil
import subprocess
import sys

from rig import ROOT


def plasma() -> str | None:
    """Arrow 11 was the last release with Plasma, and has no wheel for a later Python."""
    base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    return base and _python("plasma", base, ["pyarrow==11.0.0", "numpy<2"])


def vineyard() -> str:
    return _python("vineyard", sys.executable, ["vineyard==0.24.2"])


def _python(name: str, base: str, requirements: list[str]) -> str:
    """The environment's interpreter. It is made on first use."""
    folder = ROOT / "build" / "peers" / name
    python, installed = folder / "bin" / "python", folder / "installed"
    wanted = "\n".join(requirements)
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        print(f"Installing {' '.join(requirements)} in {folder}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        installed.write_text(wanted)
    return str(python)

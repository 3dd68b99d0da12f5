"""Environments under build/ for the peers that cannot share ours."""

import shutil
import subprocess
import sys
import sysconfig

from rig import ROOT


def plasma() -> str | None:
    """Arrow 11 was the last release with Plasma, and has no wheel for a later Python."""
    base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    return base and _python("plasma", base, ["pyarrow==11.0.0", "numpy<2"])


def vineyard() -> str:
    return _python("vineyard", sys.executable, ["vineyard==0.24.2"])


def iceoryx() -> str:
    return _python("iceoryx2", sys.executable, ["iceoryx2==0.10.0", "numpy"])


def ray() -> str:
    """It also sees this environment's packages, so both sides have the same PyTorch and pandas."""
    python = _python("ray", sys.executable, ["ray==2.61.0"])
    site = next((ROOT / "build" / "peers" / "ray").glob("lib/*/site-packages"))
    (site / "ours.pth").write_text(sysconfig.get_path("purelib"))
    return python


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

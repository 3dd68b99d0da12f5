"""The daemon's settings. A flag overrides a MEMLEASE_* variable, which overrides the TOML file."""

import os
import re
import socket
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memlease_common.errors import InvalidArgumentError, NotFoundError, nearest, one_of, quote
from memlease_common.policy import PARSERS as _POLICY_KEYS
from memlease_common.policy import Given, Policy, policy_for
from memlease_common.runtime import expand_path, job_runtime_dir, user_runtime_dir
from memlease_common.units import parse_limit, parse_seconds
from memlease_common.users import gid_of
from memlease_server import batch_jobs
from memlease_server.tenants import Rule, parse_tenant, read_rules

_MAX_FILE_BYTES = 1 << 20
# Matches a quoted string (group 1), or an unusual space outside a string. TOML rejects such spaces,
# and text that is copied from a web page often contains no-break spaces.
_ODD_SPACE = re.compile(r"""("(?:\\.|[^"\\])*"?|'[^']*'?)|[^\S\t ]""")
_KINDS = ("cpu", "gpu", "pinned")


@dataclass(frozen=True)
class Settings:
    """The daemon's settings, parsed. docs/configuration.md describes each of them.

    A capacity is an int for bytes, a float for a fraction of what the machine has, or None for the
    default.
    """

    runtime_dir: Path = field(default_factory=user_runtime_dir)
    cpu_capacity: int | float | None = None
    gpu_capacity: int | float | None = None
    pinned_capacity: int | float | None = None
    swap_dir: Path | None = None
    swap_capacity: int | float | None = None
    state_dir: Path | None = None
    supervise: bool | None = None  # None means on, unless systemd stores the descriptors.
    listen: str | None = None
    metrics: str | None = None
    log_format: str = "text"
    group: int | None = None  # If set, the daemon is shared with this Unix group.
    admin_group: int | None = None
    idle_exit: float | None = None
    cache_seconds: float = 30.0
    tenants: Sequence[Rule] = ()
    policies: Mapping[str, Policy] = field(default_factory=lambda: dict.fromkeys(_KINDS, Policy()))

    @property
    def swap_path(self) -> Path:
        return (self.swap_dir or _default_swap_dir(self.runtime_dir)).absolute()

    @property
    def state_path(self) -> Path:
        return (self.state_dir or self.swap_path).absolute()


def temporary_swap_dir() -> Path:
    """Return the swap directory for a user whose state directory cannot be used."""
    return Path(f"/var/tmp/memlease-{os.geteuid()}")


def _default_swap_dir(runtime_dir: Path) -> Path:
    """Return the swap directory to use when none is configured.

    It is normally in the user's state directory, which no cleaner empties, and includes the host
    name because machines may share a home. A batch job's files are useless after the job, so they
    go to /var/tmp.
    """
    if runtime_dir == job_runtime_dir():
        return batch_jobs.swap_dir(runtime_dir)
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    base = base if base.is_absolute() else Path(os.path.expanduser("~/.local/state"))
    existing = next(each for each in (base, *base.parents) if os.path.exists(each))
    # Under `sudo`, the home directory may belong to another user.
    is_own = base.is_absolute() and existing.stat().st_uid == os.geteuid()
    if not (is_own and os.access(existing, os.W_OK)):
        return temporary_swap_dir()
    return base / "memlease" / socket.gethostname()


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("it is not a path")
    return Path(text)


def _capacity(text: str) -> int | float:
    """Parse a size into bytes, or a percentage into a fraction."""
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *%", text, re.ASCII)):
        return parse_limit(text)
    if float(match[1]) > 100:
        raise ValueError("a share is at most 100%")
    return float(match[1]) / 100


def _gpu_capacity(text: str) -> int | float:
    """Parse a GPU's capacity, which may also be a fraction such as 0.9, as in PyTorch and vLLM."""
    if re.fullmatch(r"[2-9]|[1-9]\d|100", text, re.ASCII):
        raise ValueError(f"did you mean {text}GiB? Write either '{text}%' or '{text}GiB'")
    if not re.fullmatch(r"\d*\.\d+|1", text, re.ASCII):
        return _capacity(text)
    if float(text) > 1:
        raise ValueError("a fraction is at most 1, and a size needs a unit, as in '1.5GiB'")
    return float(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"(\d*\.?\d+|inf) *s?", text, re.ASCII):
        raise ValueError("give a number of seconds from 0 up")
    return parse_seconds(float(text.rstrip("s")), "a duration")


def _host_and_port(text: str) -> str:
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]*):(\d{1,5})", text, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ValueError("give HOST:PORT, such as 127.0.0.1:7070")
    return f"{match[1] or '127.0.0.1'}:{match[2]}"


def _yes_or_no(text: str) -> bool:
    yes, no = ["true", "yes", "on", "1"], ["false", "no", "off", "0"]
    return one_of(text, yes + no) in yes


PARSERS: dict[str, Callable[[str], Any]] = {
    "runtime_dir": _path,
    "cpu_capacity": _capacity,
    "gpu_capacity": _gpu_capacity,
    "pinned_capacity": _capacity,
    "swap_dir": _path,
    "swap_capacity": _capacity,
    "state_dir": _path,
    "supervise": _yes_or_no,
    "listen": _host_and_port,
    "metrics": _host_and_port,
    "log_format": lambda text: one_of(text, ["text", "json"]),
    "group": gid_of,
    "admin_group": gid_of,
    "idle_exit": _seconds,
    "cache_seconds": _seconds,
    **{f"{kind}_pool_{key}": parse for kind in _KINDS for key, parse in _POLICY_KEYS.items()},
}


def load(file: Path | None, flags: Mapping[str, str | None], env: Mapping[str, str]) -> Settings:
    """Merge the file, the environment and the flags into settings, or raise if one is invalid."""
    given: dict[str, Given] = {}
    # Clients look for the daemon at this address, so it is the default runtime directory.
    if address := env.get("MEMLEASE_ADDRESS", "").strip():
        given["runtime_dir"] = _parse("runtime_dir", address, "MEMLEASE_ADDRESS", env)
    if named := file or env.get("MEMLEASE_CONFIG"):
        file = expand_path(str(named), env)
        has_group = bool(flags.get("group") or env.get("MEMLEASE_GROUP", "").strip())
        for key, (value, where) in _read(file, env, shared=has_group):
            given[key] = Given(file.parent / value if isinstance(value, Path) else value, where)
    for key in PARSERS:
        variable = f"MEMLEASE_{key.upper()}"
        if (flag := flags.get(key)) is not None:
            given[key] = _parse(key, flag, "--" + key.replace("_", "-"), env)
        elif env.get(variable, "").strip():
            given[key] = _parse(key, env[variable], variable, env)
    policies = {kind: _pop_policy(kind, given, env) for kind in _KINDS}
    return Settings(**{key: each.value for key, each in given.items()}, policies=policies)


def _parse(key: str, text: str, where: str, env: Mapping[str, str]) -> Given:
    """Parse one setting. `where` names its source for error messages."""
    try:
        value = PARSERS[key](text.strip())
        return Given(expand_path(str(value), env) if isinstance(value, Path) else value, where)
    except (ValueError, NotFoundError) as error:
        raise InvalidArgumentError(f"{where} cannot be {quote(text)}: {error}") from None


def _pop_policy(kind: str, given: dict[str, Given], env: Mapping[str, str]) -> Policy:
    """Remove the `KIND_pool_*` settings from `given`, and return the policy that they describe."""
    prefix = f"{kind}_pool_"
    own = {key: given.pop(prefix + key) for key in _POLICY_KEYS if prefix + key in given}
    return policy_for(kind, own, env) or Policy()


def _read(file: Path, env: Mapping[str, str], *, shared: bool) -> Iterator[tuple[str, Given]]:
    """Yield each setting in a TOML file, with its key."""
    title, lines = quote(str(file)), []
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES} bytes")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        lines = [
            _ODD_SPACE.sub(lambda m: m[1] or " ", each) for each in re.split(r"\r\n?|\n", text)
        ]
        table = tomllib.loads("\n".join(lines))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the config {title}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        bad_line = f" in {quote(lines[int(at[1]) - 1])}" if at else ""
        raise InvalidArgumentError(
            f"the config {title} is not TOML in UTF-8: {error}{bad_line}. "
            'A setting looks like: cpu_capacity = "8GiB"'
        ) from None

    def locate(*keys: str) -> str:
        """Return the file and line of a nested key, for an error message.

        tomllib does not record line numbers, so this searches the text for each key in turn.
        """
        line = 0
        for key in keys:
            pattern = re.compile(rf"""(^|[\s\[{{.,])["']?{re.escape(key)}["']?\s*[]=.]""")
            found = (
                n for n in range(line, len(lines)) if pattern.search(lines[n].partition("#")[0])
            )
            line = next(found, line)
        return f"{title}, line {line + 1}: {quote(keys[-1])}"

    seen = set()
    shared |= "group" in map(_normalise_key, table)
    for written, value in table.items():
        key, where = _normalise_key(written), locate(written)
        if key in seen:
            raise InvalidArgumentError(f"{where} is set twice: remove one")
        seen.add(key)
        if key == "tenants" and isinstance(value, dict):
            rules = [
                r for label in value for r in _tenant_rules(label, value[label], locate, shared)
            ]
            yield key, Given(rules, where)
        elif key not in PARSERS:
            closest = nearest(key, PARSERS)
            is_table = isinstance(value, dict) or key == "tenants"
            hint = "the only tables are [tenants.NAME]" if is_table else f"did you mean {closest}?"
            raise InvalidArgumentError(f"{where} is not a setting: {hint}")
        elif not isinstance(value, str | int | float) or (
            isinstance(value, bool) and key != "supervise"
        ):
            raise InvalidArgumentError(f"{where} takes one string or number")
        else:
            yield key, _parse(key, str(value), where, env)


def _normalise_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _tenant_rules(
    label: str, table: Any, locate: Callable[..., str], shared: bool
) -> Iterator[Rule]:
    """Yield the rules of one [tenants.NAME] table, key by key, so that an error has its line."""
    try:
        parse_tenant(label, shared=shared)
    except (InvalidArgumentError, NotFoundError) as error:
        raise InvalidArgumentError(
            f"{locate('tenants', label)} is not a valid tenant: {error}"
        ) from None
    for keys, part in (
        [([key], {key: value}) for key, value in table.items()]
        if isinstance(table, dict)
        else [([], table)]
    ):
        try:
            yield from read_rules(label, part)
        except InvalidArgumentError as error:
            where = locate("tenants", label, *keys)
            misplaced = keys and _normalise_key(keys[0]) in PARSERS
            why = "a setting goes above the first [tenants.NAME]" if misplaced else error
            raise InvalidArgumentError(f"{where} has a mistake: {why}") from None

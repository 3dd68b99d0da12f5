"""Looking up users and groups. Clients do this, so that the daemon never waits for a lookup."""

import grp
import operator
import pwd
from collections.abc import Callable

from memlease_common.errors import InvalidArgumentError, NotFoundError, quote


def uid_of(user: int | str) -> int:
    return _number(user, "user", lambda name: pwd.getpwnam(name).pw_uid)


def gid_of(group: int | str) -> int:
    return _number(group, "group", lambda name: grp.getgrnam(name).gr_gid)


def tenant_of(owner: int | str) -> str:
    """Turn a user, or "USER/LABEL", into "UID/LABEL"."""
    user, _, label = owner.partition("/") if isinstance(owner, str) else (owner, "", "")
    return f"{uid_of(user)}/{label.strip()}"


def own_label_or_tenant(text: str) -> str:
    """Work like `tenant_of`, except that a word with no slash is a label and not a user."""
    return tenant_of(text) if "/" in text else text


def _number(given: int | str, what: str, look_up: Callable[[str], int]) -> int:
    if isinstance(given, bool):
        raise TypeError(f"a {what} is a name or number, not {given}")
    if isinstance(given, str):
        name = given.strip()
        try:
            given = int(name) if name.isascii() and name.isdigit() else look_up(name)
        except (KeyError, ValueError):
            raise NotFoundError(f"there is no {what} {quote(name)}: try its number") from None
    if not 0 <= operator.index(given) < 2**32:
        raise InvalidArgumentError(f"{given} cannot be a {what}'s number")
    return given

"""Following a name as new versions are published under it."""

from typing import Any, NamedTuple, Self

from memlease._internal.buffers import reading
from memlease._internal.buffers.reading import Query
from memlease._internal.connector import Connector


class Update(NamedTuple):
    """One publication under a name, as `watch` yields it. A later one has a greater `version`."""

    version: int
    value: Any


class Watch:
    """An iterator of updates. It keeps no reference to them, so each is freed with its arrays."""

    def __init__(self, connector: Connector, query: Query) -> None:
        self._connector, self._query = connector, query.checked()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Update:
        return self.advance_to(self.newest())

    def newest(self) -> Update:
        """Wait for a version that has not been yielded."""
        opened = reading.open_named(self._connector, self._query)
        return Update(opened.version, opened.value(self._query))

    def advance_to(self, update: Update) -> Update:
        self._query = self._query._replace(seen_version=update.version)
        return update

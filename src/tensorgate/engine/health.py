"""Whether what is loaded can answer. Every health route of every protocol asks here."""

from tensorgate.core.servable import Servable
from tensorgate.errors import Unavailable
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.versions import State, Status


class Health:
    """It takes no lease and waits for nothing, so a probe is answered whatever the models are doing."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def outage(self, servable: Servable) -> str | None:
        """Its own, or that of a servable which it calls."""
        return self._outage(servable, set())

    def all_down(self) -> bool:
        """Whether there are loaded servables, and not one of them can answer."""
        found = False
        for entry in self._catalog.entries.values():
            for loaded in entry.serving.values():
                if not self.outage(loaded.servable):
                    return False
                found = True
        return found

    def statuses(self, name: str) -> list[Status]:
        """The catalog's, except that a version with an outage shows as one that is yet to load."""
        serving, result = self._catalog.entry(name).serving, []
        for status in self._catalog.statuses(name):
            outage = (loaded := serving.get(status.version)) and self.outage(loaded.servable)
            result.append(
                status._replace(state=State.LOADING, error=Unavailable(outage)) if outage else status
            )
        return result

    def _outage(self, servable: Servable, seen: set[tuple[str, int | None]]) -> str | None:
        if own := servable.outage():
            return own
        for member in servable.description.members:
            if member in seen:  # graphs may call each other
                continue
            seen.add(member)
            name, version = member
            entry = self._catalog.entries.get(name)
            loaded = entry.select(version) if entry else None
            if reason := self._outage(loaded.servable, seen) if loaded else "it is not being served":
                return f"it needs {name!r}, and {reason}"
        return None

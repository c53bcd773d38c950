"""The ledger: every question and answer, as lines of JSON that are only ever added to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_imbalance.atomic import write_whole
from lightning_imbalance.data.files import json_records
from lightning_imbalance.errors import ConfigurationError, DataError

LEDGER_FORMAT = 1
Event = dict[str, Any]


def timestamp(moment: datetime | None = None) -> str:
    """Write a time, by default now, in a form that sorts as text."""
    return (moment or datetime.now()).astimezone(UTC).isoformat(timespec="microseconds")


class Ledger:
    """The file ``ledger.jsonl`` in a folder.

    Args:
        folder: It is made when first written to.
        writes: If false, additions stay in memory, as they must on every rank but one.
    """

    def __init__(self, folder: Path, writes: bool = True) -> None:
        self.path = folder / "ledger.jsonl"
        self.writes = writes
        self._is_locked = False
        self._saved = self._read()
        self.events = [event for _, event in json_records(self.path, "utf-8")] if self._saved else []
        if self._saved and not (self.events and "format" in self.events[0]):
            raise DataError(f"{self.path} does not start with its format, so it is not a ledger.")
        if self.events and self.events[0]["format"] > LEDGER_FORMAT:
            raise ConfigurationError(f"{self.path} is from a later version of lightning-imbalance. Upgrade it.")

    def of_kind(self, kind: str) -> Iterator[Event]:
        """Go through the events of one kind, oldest first."""
        return (event for event in self.events if event.get("event") == kind)

    def add(self, events: list[Event]) -> None:
        """Add events, all or none: the longer file replaces the shorter in one step."""
        if not events:
            return
        stamped = [{**event, "at": event.get("at") or timestamp()} for event in events]
        if not self.events:
            stamped = [{"format": LEDGER_FORMAT}, *stamped]
        if self.writes:
            with self.locked():
                if self._read() != self._saved:
                    raise ConfigurationError(f"{self.path} was changed by another run. Run the command again.")
                lines = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in stamped)
                longer = (
                    self._saved.removesuffix(b"\n")
                    + b"\n" * bool(self._saved)
                    + lines.encode("utf-8", "backslashreplace")
                )
                write_whole(self.path, longer)
                self._saved = longer
        self.events += json.loads(json.dumps(stamped))  # as they will be read back

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The operating system lifts the lock of a run that is killed."""
        if self._is_locked or not self.writes:
            yield
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path.with_name(".lock")).acquire(blocking=False)
        except Timeout:
            raise ConfigurationError(f"Another run is using {self.path.parent}. Wait for it to end.") from None
        self._is_locked = True
        try:
            with held:
                yield
        finally:
            self._is_locked = False

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

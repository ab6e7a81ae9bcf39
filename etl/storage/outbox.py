"""Sends alerts so that each destination hears of each thing once, and remembers what it heard."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from etl.core import alerts, environment
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.storage import disk
from etl.storage.batches import Batches

News = TypeVar("News", bound=Hashable)
# What a message was about, as JSON values.
Subject = dict[str, Any]

# A destination is its position in `alerts.urls`, from 1, or this.
_HERE = 0


class Message(NamedTuple):
    """An alert, for an `Outbox` to send."""

    title: str
    body: str
    attachments: Sequence[Path] = ()


@dataclass(frozen=True)
class Outbox:
    """Each message that was sent is a batch. The caller holds a lock that covers them."""

    sent: Batches
    # Prints or logs a message. That is one more destination.
    show: Callable[[Message], None] | None = None
    # Whether a destination that is added later counts as having heard what the others have.
    spares_newcomers: bool = True

    def send(
        self,
        news_after: Callable[[int, Iterator[Subject]], News | None],
        compose: Callable[[News], tuple[Message, Subject]],
    ) -> list[str]:
        """One message to each destination that has news. Returns why deliveries failed.

        `news_after` gets a destination's position, and what it has heard, the latest first. Those
        with equal news share a message. One that fails has the same news next time.
        """
        # A URL without its secrets still tells a destination that has moved in the list.
        marks = [digest(service.url(privacy=True))[:16] for service in alerts.destinations()]
        destinations = list(range(_HERE if self.show else 1, len(marks) + 1))
        waiting: dict[News, list[int]] = defaultdict(list)
        for destination in destinations:
            if news := news_after(destination, self._heard(destination, marks)):
                waiting[news].append(destination)
        faults = []
        for news, recipients in waiting.items():
            (message, subject), left_out = compose(news), list(destinations)
            for destination in recipients:
                try:
                    self._deliver(message, destination)
                    left_out.remove(destination)
                except EtlError as error:
                    faults.append(str(error))
            if left_out != destinations:
                text = f"{message.title}\n\n{message.body}\n"
                self._add(text, {"marks": marks, "left_out": left_out, **subject})
        return faults

    def note(self, text: str, subject: Subject) -> None:
        """Keep something among the messages that was sent to nobody."""
        self._add(text, {"marks": [], "left_out": [], **subject})

    def empty(self) -> None:
        """Forget all messages, in one step."""
        leaving = disk.draft_of(self.sent.location)
        shutil.rmtree(leaving, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.sent.location.rename(leaving))

    def _add(self, text: str, cursor: dict[str, Any]) -> None:
        if environment.name():
            # It has sent nothing, and production has yet to.
            return
        disk.make_folder(self.sent.location)
        self.sent.draft.write_text(text, encoding="utf-8")
        self.sent.add(cursor)

    def _heard(self, destination: int, marks: list[str]) -> Iterator[Subject]:
        for number in range(self.sent.count(), 0, -1):
            record = self.sent[number].cursor
            then = record["marks"]
            position = destination and _position(destination, marks, then)
            was_there = position <= len(then) or (self.spares_newcomers and bool(then))
            if was_there and position not in record["left_out"]:
                yield record

    def _deliver(self, message: Message, destination: int) -> None:
        if destination == _HERE and self.show:
            self.show(message)
        else:
            alerts.send(*message, only=destination)


def _position(destination: int, now: list[str], then: list[str]) -> int:
    """Where a destination stood in an earlier list. A corrected URL keeps its position."""
    mark = now[destination - 1]
    positions = [position for position, other in enumerate(then, 1) if other == mark]
    return positions[0] if positions and destination not in positions else destination

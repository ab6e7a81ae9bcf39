"""Sends each alert once to each destination, and retries only where a delivery failed."""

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

# A destination is a position in `alerts.urls`, counted from 1. This one stands for `Outbox.show`.
_LOCAL = 0


class Message(NamedTuple):
    """An alert, for an `Outbox` to send."""

    title: str
    body: str
    attachments: Sequence[Path] = ()


@dataclass(frozen=True)
class Outbox:
    """Sends alerts, and stores each as a batch. The caller holds a lock that covers the batches."""

    sent: Batches
    # Prints or logs a message. That is one more destination.
    show: Callable[[Message], None] | None = None
    # Whether a destination that is added later is spared the alerts that were sent before.
    spares_newcomers: bool = True

    def send(
        self,
        news_after: Callable[[int, Iterator[Subject]], News | None],
        compose: Callable[[News], tuple[Message, Subject]],
    ) -> list[str]:
        """Send one message to each destination that has news, and return the errors of deliveries.

        `news_after` is given a destination's position and the subjects already delivered to it,
        latest first. It returns what is new, or None. `compose` makes a message of that, once for
        all destinations with equal news. After a failed delivery, that destination has the same
        news next time.
        """
        # A digest of the URL without its secrets recognises a destination that has moved in the
        # list.
        marks = [digest(service.url(privacy=True))[:16] for service in alerts.destinations()]
        destinations = list(range(_LOCAL if self.show else 1, len(marks) + 1))
        waiting: dict[News, list[int]] = defaultdict(list)
        for destination in destinations:
            if news := news_after(destination, self._delivered_to(destination, marks)):
                waiting[news].append(destination)
        errors = []
        for news, recipients in waiting.items():
            message, subject = compose(news)
            left_out = list(destinations)
            for destination in recipients:
                try:
                    self._deliver(message, destination)
                    left_out.remove(destination)
                except EtlError as error:
                    errors.append(str(error))
            if left_out != destinations:
                text = f"{message.title}\n\n{message.body}\n"
                self._add(text, {"marks": marks, "left_out": left_out, **subject})
        return errors

    def note(self, text: str, subject: Subject) -> None:
        """Store a text and a subject among the messages, without sending anything."""
        self._add(text, {"marks": [], "left_out": [], **subject})

    def empty(self) -> None:
        """Forget all messages, in one step."""
        leaving = disk.draft_of(self.sent.location)
        shutil.rmtree(leaving, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.sent.location.rename(leaving))

    def _add(self, text: str, cursor: dict[str, Any]) -> None:
        if environment.name():
            # An environment sends nothing, and production still has to send this.
            return
        disk.make_folder(self.sent.location)
        self.sent.draft.write_text(text, encoding="utf-8")
        self.sent.add(cursor)

    def _delivered_to(self, destination: int, marks: list[str]) -> Iterator[Subject]:
        """Yield the subjects of the messages that reached a destination, latest first."""
        for number in range(self.sent.count(), 0, -1):
            record = self.sent[number].cursor
            earlier_marks = record["marks"]
            position = destination and _position(destination, marks, earlier_marks)
            was_there = position <= len(earlier_marks) or (
                self.spares_newcomers and bool(earlier_marks)
            )
            if was_there and position not in record["left_out"]:
                yield record

    def _deliver(self, message: Message, destination: int) -> None:
        if destination == _LOCAL and self.show:
            self.show(message)
        else:
            alerts.send(*message, only=destination)


def _position(destination: int, now: list[str], earlier_marks: list[str]) -> int:
    """Return a destination's position in an earlier list. A corrected URL keeps its position."""
    mark = now[destination - 1]
    positions = [position for position, other in enumerate(earlier_marks, 1) if other == mark]
    return positions[0] if positions and destination not in positions else destination

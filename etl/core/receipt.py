"""A receipt says what an output was built from, and what came out."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from etl.core.errors import EtlError

FORMAT = 2


def require_format(found: int, supported: int, what: object) -> None:
    """Refuse stored data that a later release wrote."""
    if found > supported:
        raise EtlError(
            f"{what} has format {found}, and this release of etl reads up to format {supported}. "
            "Upgrade etl."
        )


@dataclass(frozen=True)
class Recipe:
    """The inputs of a task that are known before it is built, as digests."""

    task: str = ""
    code: str = ""
    # Declared settings, class attributes, environment variables and query parameters.
    settings: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)

    def change_since(self, old: Self) -> str | None:
        """Return the first difference from an older recipe, as a reason to rebuild, or None."""
        if self.task != old.task:
            return f"last built by {old.task}"
        if self.code != old.code:
            return "code changed"
        for kind, now, then in (
            ("", self.settings, old.settings),
            ("input ", self.inputs, old.inputs),
        ):
            for name in (*now, *then):
                if now.get(name) != then.get(name):
                    return f"{kind}{name} changed"
        return None


@dataclass(frozen=True)
class Receipt:
    recipe: Recipe
    built_at: datetime
    # What the task recorded: row counts, check results, an ETag.
    facts: dict[str, Any] = field(default_factory=dict)
    # Equal digests mean equal content, so consumers need not be rebuilt.
    digest: str = ""
    # What the target needs to recognise its data, such as a file's size and hash.
    stored: dict[str, Any] = field(default_factory=dict)
    # The task's module, family and parameters, with which `etl verify --repair` runs it again.
    builder: list[Any] = field(default_factory=list)
    # What the build read, as `Observation.stored()` gives it.
    observed: list[dict[str, Any]] = field(default_factory=list)
    # The labels of the tasks upstream that read a table. They tell whether a table was made from a
    # task's output, in which case it is not an input of that task.
    upstream_readers: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        converted = {"recipe": vars(self.recipe), "built_at": self.built_at.isoformat()}
        return json.dumps({"format": FORMAT, **vars(self), **converted})

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> Self | None:
        """Parse a receipt. A damaged one gives None, so that its output is built again."""
        try:
            data = json.loads(text)
            require_format(data["format"], FORMAT, f"The receipt of {origin}")
            return cls(
                Recipe(**data["recipe"]),
                datetime.fromisoformat(data["built_at"]),
                dict(data["facts"]),
                data["digest"],
                dict(data["stored"]),
                list(data["builder"]),
                # Format 1 has neither.
                list(data.get("observed", [])),
                list(data.get("upstream_readers", [])),
            )
        except (ValueError, TypeError, KeyError):
            return None

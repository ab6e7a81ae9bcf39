"""Small JSON files for state that can be worked out again."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etl.core.receipt import require_format
from etl.storage import disk


@dataclass(frozen=True)
class StateFile:
    """A small versioned JSON file, for state that can be worked out again if it is lost."""

    path: Path
    version: int
    # Whether it must outlast a power cut.
    durable: bool = False

    def read(self) -> dict[str, Any]:
        """Return its values, or {} if it is missing or damaged. A later version is refused."""
        try:
            stored = dict(json.loads(self.path.read_bytes()))
            require_format(stored.pop("format"), self.version, self.path)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        return stored

    def write(self, **values: object) -> None:
        """Replace its values. The caller holds a lock that covers the file."""
        text = json.dumps({"format": self.version, **values})
        disk.write_atomically(self.path, text, durable=self.durable)

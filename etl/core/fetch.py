"""Tasks that bring a source's data into the raw layer."""

import re
import shutil
from pathlib import Path

from etl.core import run
from etl.core.errors import EtlError
from etl.core.raw import Batches, Raw
from etl.core.receipt import Recipe, digest, file_digest
from etl.core.task import SourceParameter, Task

MAX_LOCAL_BYTES = 64 << 30


def within_limit(path: Path) -> Path:
    """Refuses a local file that is too large, before it is hashed or copied."""
    if path.stat().st_size > MAX_LOCAL_BYTES:
        raise EtlError(f"{path} is larger than {MAX_LOCAL_BYTES >> 30} GiB. Split it.")
    return path


class Fetch(Task):
    """Depends on its request and its maximum age alone, so no edit or upgrade downloads again.

    If it has a `SourceParameter` and a `raw()` output, that file is imported in place of a fetch.
    """

    def request(self) -> object:
        """What is asked of the source, such as a URL. Only its digest is stored."""
        raise NotImplementedError(f"{self.task_family} has no request()")

    def fetch(self) -> None:
        """Write the output's draft, or nothing if the source says that it has not changed."""
        raise NotImplementedError(f"{self.task_family} has no fetch()")

    def verify(self, path: Path) -> None:
        """Raise EtlError if a fetched or imported file must not become the current edition."""

    def content_digest(self, path: Path) -> str:
        """Override to leave out what differs between equal replies, such as timings."""
        return file_digest(path)

    def raw(self, name: str) -> Raw:
        """The editions of a file such as `roster.json`."""
        stem, dot, suffix = name.partition(".")
        return Raw(self.folder("raw", stem), dot + suffix, self.content_digest)

    def batches(self, name: str, version: int = 1) -> Batches:
        """The batches of an incremental source, each a file like `cases.csv.gz`."""
        stem, dot, suffix = name.partition(".")
        return Batches(self.folder("raw", stem), dot + suffix, version)

    def source_file(self) -> Path | None:
        """The local file that the task's `SourceParameter` names, if it is given."""
        for name, parameter in self.get_params():
            if isinstance(parameter, SourceParameter) and (given := getattr(self, name)):
                if not (path := Path(given).expanduser()).is_file():
                    raise EtlError(f"There is no file {given} to import.")
                return within_limit(path)
        return None

    def build(self) -> None:
        if source := self._edition_to_import():
            shutil.copyfile(source, self.output().draft)
            suffix = re.search(r"(\.[a-z]{1,8})?(\.gz)?$", source.name.lower())
            self.record(imported=source.name, suffix=suffix and suffix[0], final=True)
        elif run.is_offline():
            raise EtlError("This is not in the raw layer, and the run is offline.")
        else:
            self.fetch()
        for target in self.targets():
            if isinstance(target, Raw) and target.draft.exists():
                self.verify(target.draft)

    def fingerprint(self) -> str:
        return ""

    def recipe(self, inputs: dict[str, str]) -> Recipe:
        if run.is_offline() and (kept := self.targets()[0].receipt()):
            return kept.recipe
        if source := self._edition_to_import():
            return Recipe(settings={"imported file": file_digest(source)})
        output = self.output()
        if isinstance(output, Raw) and not self.is_forced:
            # An imported edition stands until a fetch is forced.
            receipt = output.stored_receipt()
            if receipt and "imported" in receipt.facts and output.exists():
                return receipt.recipe
        return Recipe(settings={"request": digest(self.request())})

    def _edition_to_import(self) -> Path | None:
        return self.source_file() if isinstance(self.output(), Raw) else None

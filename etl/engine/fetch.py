"""Tasks that bring a source's data into the raw layer."""

import re
import shutil
from pathlib import Path

from etl.core import environment, parquet_pages, run
from etl.core.digests import digest, file_digest, input_digest
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.core.receipt import Recipe
from etl.core.settings import data_dir
from etl.core.source_code import importable_name
from etl.engine.definition import SourceParameter
from etl.engine.task import Task
from etl.storage.batches import Batches
from etl.storage.raw import Raw


class Fetch(Task):
    """A task that stores a source's data in the raw layer.

    It runs again only when its `request()` changes or its `max_age()` has passed, so an edit or an
    upgrade downloads nothing. If it has a `SourceParameter` and a `raw()` output, the file that the
    parameter names is imported in place of a fetch.
    """

    _is_observed = False

    def request(self) -> object:
        """What is asked of the source, such as a URL. Only its digest is stored."""
        raise NotImplementedError(f"{self.task_family} has no request()")

    def fetch(self) -> None:
        """Write the output's draft, or nothing if the source says that it has not changed."""
        raise NotImplementedError(f"{self.task_family} has no fetch()")

    def source_id(self) -> object:
        """Identifies the source of its batches. A stored cursor is valid only for that source."""
        return self.request()

    def verify(self, path: Path) -> None:
        """Raise EtlError if a fetched or imported file must not become the current edition."""

    def content_digest(self, path: Path) -> str:
        """Override to leave out what differs between equal replies, such as timings."""
        return file_digest(path)

    def raw(self, name: str) -> Raw:
        """The editions of a file such as `roster.json`."""
        return Raw(self._raw_folder(name), _suffix(name), self.content_digest)

    def batches(self, name: str, version: int = 1) -> Batches:
        """The batches of an incremental source, each a file like `cases.csv.gz`."""
        return Batches(self._raw_folder(name), _suffix(name), version)

    def _raw_folder(self, name: str) -> str:
        """Return the folder for `orders.csv`: `orders`, or the full name if that is taken."""

        def choose() -> str:
            short, full = self._key("raw", name.partition(".")[0]), self._key("raw", name)
            if (data_dir() / full).exists() or _belongs_to_another_output(
                short, name, self.task_family
            ):
                return full
            # The first output of the run to ask for the short name gets it.
            owner = run.current().once(("claim", short), lambda: name)
            return short if owner == name else full

        return run.current().once((self, "raw", name), choose)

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
        elif run.is_offline() and not self._is_importing():
            raise EtlError("This is not in the raw layer, and the run is offline.")
        else:
            for target in self._targets():
                if isinstance(target, Batches):
                    self._require_same_source(target)
            self.fetch()
        for target in self._targets():
            if isinstance(target, Raw) and target.draft.exists():
                with target.checking():
                    parquet_pages.require_sound(target.draft, self.scratch)
                    self.verify(target.draft)

    def _prepare_in_environment(self) -> None:
        """Refuse to run, because an environment never writes to the raw layer."""
        if self.is_forced:
            reason = "is forced"
        elif self._is_importing():
            reason = "has a file to import"
        else:
            reason = "has not finished a fetch in production"
        raise EtlError(
            f"{self.task_family} {reason}, and the environment {environment.name()} only reads "
            f"the raw layer. Run it without --env: etl run "
            f"{importable_name(self.task_module)}:{self.task_family}"
        )

    def _recipe(self, inputs: dict[str, str]) -> Recipe:
        if run.is_offline() and not self._is_importing() and (kept := self._targets()[0].receipt()):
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
        is_edition = self._is_importing() and isinstance(self.output(), Raw)
        return self.source_file() if is_edition else None

    def _is_importing(self) -> bool:
        """Whether a local file takes the place of the source in this run."""
        options = run.current().options
        given = [getattr(self, n) for n, p in self.get_params() if isinstance(p, SourceParameter)]
        if options.ignore_imports or not any(given):
            return False
        # A fetch of batches may have another use for the parameter, such as a folder to read.
        is_file = any(Path(str(value)).expanduser().is_file() for value in given if value)
        return is_file or isinstance(self.output(), Raw)

    def _require_same_source(self, batches: Batches) -> None:
        """Refuse to add to batches that came from another source, unless a run option allows it."""
        options, family = run.current().options, self.task_family
        if family in options.start_over:
            batches.set_aside()
        if self._is_importing():
            return
        known, now = batches.source.read().get("id"), input_digest(self.source_id())
        if known not in (None, now) and batches.count() and family not in options.same_source:
            raise EtlError(
                f"The batches in {batches} came from another source than the one that {family} "
                "asks now, and their cursor would skip or repeat its rows. If it is the same "
                f"source at a new address, run once with --same-source {family}. If it is another, "
                f"run once with --start-over {family}, which keeps the old batches and table under "
                "dated names. If its request changes routinely, define source_id()."
            )
        if known != now:
            batches.source.write(id=now)


def _suffix(name: str) -> str:
    return "".join(name.partition(".")[1:])


def _belongs_to_another_output(folder: str, name: str, family: str) -> bool:
    """Whether a raw folder holds what another task fetched under another suffix."""
    receipt = Raw(folder, "").stored_receipt()
    if receipt and receipt.builder[1:2] == [family]:
        return False
    if receipt and (known := receipt.stored.get("suffix")) is not None:
        return bool(known != _suffix(name))
    if receipt and "imported" in receipt.facts:
        return False
    # Editions are named TIME-DIGEST.suffix, and batches NUMBER-TIME.suffix.
    names = (path.name for path in (data_dir() / folder).glob("[0-9]*-*"))
    suffixes = {re.sub(r"^\d+(T[\d.]+Z-\w+|-[\dT.]+Z)", "", held) for held in names}
    return bool(suffixes) and _suffix(name) not in suffixes

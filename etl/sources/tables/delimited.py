"""Parses a CSV into a Parquet file of text.

Arrow parses, because DuckDB's reader refuses mixed line ends and does not count empty rows.
"""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from etl.core.errors import EtlError
from etl.sources.tables import footer, quotes, text
from etl.sources.tables.layout import Layout, split, trimmed

_MAX_MISFITS_IN_A_ROW = 1_000_000
_ROW_GROUP_BYTES = 16 << 20
_PAD = "To read the missing ones as NULL, state etl.Spelling(pad_short_rows=True)"


def convert(
    chunks: Iterator[str], layout: Layout, file: str, to: Path, faults: Mapping[int, str]
) -> int:
    """Write the data that follows the header, and return the number of rows.

    `faults` has the reasons of rows that are known to be bad, once `chunks` has been read.
    """
    data = to.with_suffix(".csv")
    are_quotes_sound = _copy(chunks, data, layout, file)
    misquoted = {}
    if layout.is_spaced or layout.quotes != "doubled":
        with (usual := to.with_suffix(".usual")).open("w", encoding="utf-8", newline="") as copy:
            csv.writer(copy, delimiter=layout.separator).writerows(_strictly(data, layout, file))
        usual.replace(data)
    elif not are_quotes_sound:
        misquoted = quotes.bad_rows(data, layout, file)
    parser = _Parser(layout, file, misquoted)
    count = 0
    with pyarrow.parquet.ParquetWriter(to, parser.schema, write_statistics=False) as writer:
        for group in parser.groups(data):
            writer.write_table(_with_faults(group, faults) if faults else group)
            count += len(group)
    data.unlink()
    return count


def _copy(chunks: Iterator[str], to: Path, layout: Layout, file: str) -> bool:
    """Write the text as UTF-8, and return whether its quotes are all in place."""
    scanner, unfinished = quotes.Scanner(layout.separator), b""
    with to.open("wb") as copy:
        for chunk in chunks:
            content = unfinished + chunk.encode()
            end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
            lines, unfinished = content[:end], content[end:]
            if len(unfinished) > text.MAX_ROW_BYTES:
                raise text.too_long(file)
            scanner.feed(lines)
            copy.write(lines)
        # Windows' `copy a.csv+b.csv` ends the file with Ctrl-Z. A quote that is left open in the
        # last row runs on into the empty line, and so is seen to span lines.
        scanner.feed(last := unfinished.removesuffix(b"\x1a") + b"\n\n")
        copy.write(last)
    return scanner.is_sound


def _with_faults(rows: pa.Table, faults: Mapping[int, str]) -> pa.Table:
    places = pc.index_in(rows["_row"], pa.array(faults.keys(), pa.int64()))
    reasons = pc.coalesce(pa.array(faults.values()).take(places), rows["_fault"])
    return rows.set_column(rows.schema.get_field_index("_fault"), "_fault", reasons)


class _Parser:
    def __init__(self, layout: Layout, file: str, misquoted: Mapping[int, str]) -> None:
        self._layout = layout
        self._file = file
        self._misquoted = misquoted
        # Rows that Arrow passed over for their number of fields, by number, with their text.
        self._misfits: deque[tuple[int, str]] = deque()
        self._next_row = layout.header_row + 1
        texts = [(name, pa.string()) for name in (*layout.names, "_fault", "_text")]
        self.schema = pa.schema([*texts, ("_row", pa.int64())])

    def groups(self, data: Path) -> Iterator[pa.Table]:
        group, written = [self._no_rows()], 0
        for table in self._tables(data):
            group.append(table)
            # The last two stay, so that the file's end is seen together with rows before it.
            if sum(part.nbytes for part in group[:-2]) > _ROW_GROUP_BYTES:
                yield (full := pa.concat_tables(group[:-2]))
                written += len(full)
                del group[:-2]
        yield self._without_footer(pa.concat_tables(group), written)

    def _without_footer(self, end: pa.Table, rows_before: int) -> pa.Table:
        """Fault the last row of data if it is a total or a count. Notes may follow it."""
        first = max(len(end) - footer.MAX_ROWS - 1, 0)
        last_rows = end.slice(first).to_pylist()
        cells = [tuple(row[name] for name in self._layout.names) for row in last_rows]
        # A `Total` that recurs is a category.
        totals = pc.match_substring_regex(end[0].combine_chunks(), footer.TOTAL)
        for n in range(len(cells) - 1, 0, -1):
            at = first + n
            if totals.true_count == 1 and totals[at].as_py() and footer.is_total(cells[n]):
                fault = "it is a row of totals"
            elif footer.is_count(cells[n], rows_before + at, cells[n - 1]):
                fault = "it is a count of the rows"
            elif footer.is_note(cells[n]):
                continue
            else:
                break
            row = {"_fault": fault, "_text": self._join(cells[n]), "_row": last_rows[n]["_row"]}
            return pa.concat_tables(
                [end[:at], pa.Table.from_pylist([row], self.schema), end[at + 1 :]]
            )
        return end

    def _tables(self, data: Path) -> Iterator[pa.Table]:
        fields = [str(number) for number in range(self._layout.width)]
        try:
            with pyarrow.csv.open_csv(
                pa.OSFile(str(data)),
                pyarrow.csv.ReadOptions(
                    use_threads=False, column_names=fields, block_size=text.MAX_ROW_BYTES
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._layout.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._set_aside,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(fields, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            ) as batches:
                for batch in batches:
                    yield self._table(batch)
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):
                raise text.too_long(self._file) from None
            raise EtlError(f"{self._file} is not a table of even rows: {error}") from None
        while self._misfits:
            count = min(len(self._misfits), 50_000)
            yield self._mended([self._misfits.popleft() for _ in range(count)])

    def _set_aside(self, row: Any) -> str:
        self._misfits.append((row.number + self._layout.header_row, row.text))
        return "skip" if len(self._misfits) < _MAX_MISFITS_IN_A_ROW else "error"

    def _table(self, batch: pa.RecordBatch) -> pa.Table:
        first, misfits = self._next_row, []
        self._next_row += len(batch)
        while self._misfits and self._misfits[0][0] < self._next_row:
            misfits.append(self._misfits.popleft())
            self._next_row += 1
        numbers = pa.arange(first, self._next_row)
        if misfits:
            passed_over = pa.array([number for number, _ in misfits])
            numbers = numbers.filter(pc.invert(pc.is_in(numbers, passed_over)))

        named = len(self._layout.names)
        nothing = pa.nulls(len(batch), pa.string())
        values, beyond = (batch.columns + [nothing] * named)[:named], batch.columns[named:]
        table = pa.Table.from_arrays([*values, nothing, nothing, numbers], schema=self.schema)
        unwanted = _blank(values)
        if named > 1:
            unwanted = pc.or_(unwanted, _headers(values, self._layout.written))
        suspect = pc.is_null(numbers)
        if self._misquoted:
            suspect = pc.is_in(numbers, pa.array(self._misquoted.keys(), pa.int64()))
        if beyond:
            suspect = pc.or_(suspect, pc.invert(_blank(beyond)))
        if suspect.true_count:
            rows = zip(*batch.filter(suspect).to_pydict().values(), strict=True)
            misfits += zip(numbers.filter(suspect).to_pylist(), map(self._join, rows), strict=True)
            unwanted = pc.or_(unwanted, suspect)
        if unwanted.true_count:
            table = table.filter(pc.invert(unwanted))
        if misfits and len(mended := self._mended(misfits)):
            table = pa.concat_tables([table, mended]).sort_by("_row")
        return table

    def _mended(self, misfits: list[tuple[int, str]]) -> pa.Table:
        """Rows that differ only by empty fields at the end are good. The others have a fault."""
        names, rows = self._layout.names, []
        for number, line in misfits:
            cells = next(iter(split([line], self._layout.separator)), [])
            if not (filled := len(trimmed(cells))):
                continue
            if number in self._misquoted:
                row = {"_fault": quotes.FAULT, "_text": self._misquoted[number]}
            elif filled > len(names):
                row = {"_fault": _miscount(names, filled), "_text": line}
            elif len(cells) < len(names) and not self._layout.pads_short_rows:
                row = {"_fault": f"{_miscount(names, len(cells))}. {_PAD}", "_text": line}
            elif names[1:] and trimmed(cells) == self._layout.written:
                continue
            else:
                row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            rows.append({**row, "_row": number})
        return pa.Table.from_pylist(rows, self.schema) if rows else self._no_rows()

    def _no_rows(self) -> pa.Table:
        return pa.Table.from_batches([], self.schema)

    def _join(self, cells: tuple[str | None, ...]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._layout.separator).writerow(cells)
        return line.getvalue().removesuffix("\r\n")


def _miscount(names: list[str], fields: int) -> str:
    return f"the header has {len(names)} fields and this row has {fields}"


def _blank(columns: list[pa.StringArray]) -> pa.BooleanArray:
    """The rows with nothing but spaces in these columns."""
    return _all(pc.or_kleene(pc.is_null(column), pc.utf8_is_space(column)) for column in columns)


def _headers(columns: list[pa.StringArray], written: list[str]) -> pa.BooleanArray:
    """The rows that repeat the header, as in files that were joined, byte order mark and all."""
    bare = (pc.utf8_trim(column, ' "\ufeff') for column in columns)
    return _all(map(_equal, bare, written))


def _equal(cells: pa.StringArray, name: str) -> pa.BooleanArray:
    """Given a Python value to compare with, Arrow imports pandas, which outlasts a small load."""
    is_name = pc.match_like(cells, re.sub(r"[\\%_]", r"\\\g<0>", name))
    return pc.coalesce(is_name, pc.is_valid(cells) if name else pc.is_null(cells))


def _all(masks: Iterator[pa.BooleanArray]) -> pa.BooleanArray:
    for every in itertools.accumulate(masks, pc.and_):
        if not every.true_count:
            break
    return every


def _strictly(data: Path, layout: Layout, file: str) -> Iterator[list[str]]:
    """The rows, up to a quote that is badly closed: nobody can tell where they are after that."""
    row = layout.header_row + 1
    with data.open(encoding="utf-8", newline="") as lines:
        rows = split(lines, layout.separator, layout.quotes, strict=True, spaced=layout.is_spaced)
        try:
            for cells in rows:
                yield cells
                row += 1
        except csv.Error:
            raise quotes.not_closed(row, file) from None

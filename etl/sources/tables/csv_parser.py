"""Parses a CSV into a Parquet file of text.

Arrow does the parsing, because DuckDB's reader refuses mixed line ends and does not count empty
rows. Only irregular rows, such as those with too few or too many fields, pass through Python.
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
from etl.sources.tables import csv_footer, csv_quotes, text
from etl.sources.tables.csv_layout import Layout
from etl.sources.tables.csv_rows import split, trimmed

_MAX_IRREGULAR_IN_A_ROW = 1_000_000
_ROW_GROUP_BYTES = 16 << 20
_PAD = "To read the missing ones as NULL, state etl.Spelling(pad_short_rows=True)"


def convert(
    chunks: Iterator[str], layout: Layout, file: str, to: Path, faults: Mapping[int, str]
) -> int:
    """Write the data that follows the header, and return the number of rows.

    `faults` maps the numbers of rows that are known to be bad to their reasons. It may be filled
    while `chunks` is read, as a workbook does.
    """
    data = to.with_suffix(".csv")
    are_quotes_valid = _copy(chunks, data, layout, file)
    misquoted = {}
    if layout.is_spaced or layout.quotes != "doubled":
        _rewrite_as_standard(data, layout, file)
    elif not are_quotes_valid:
        misquoted = csv_quotes.bad_rows(data, layout, file)
    parser = _Parser(layout, file, misquoted)
    count = 0
    with pyarrow.parquet.ParquetWriter(to, parser.schema, write_statistics=False) as writer:
        for group in parser.groups(data):
            writer.write_table(_with_faults(group, faults) if faults else group)
            count += len(group)
    data.unlink()
    return count


def _copy(chunks: Iterator[str], to: Path, layout: Layout, file: str) -> bool:
    """Write the text as UTF-8, and return whether all its quotes are where CSV allows them."""
    scanner, unfinished = csv_quotes.Scanner(layout.separator), b""
    with to.open("wb") as copy:
        for chunk in chunks:
            content = unfinished + chunk.encode()
            end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
            lines, unfinished = content[:end], content[end:]
            if len(unfinished) > text.MAX_ROW_BYTES:
                raise text.too_long(file)
            scanner.feed(lines)
            copy.write(lines)
        # Windows' `copy a.csv+b.csv` ends the file with Ctrl-Z. The empty line is added so that a
        # quote left open in the last row spans lines, and is refused like any other.
        last = unfinished.removesuffix(b"\x1a") + b"\n\n"
        scanner.feed(last)
        copy.write(last)
    return scanner.is_valid


def _rewrite_as_standard(data: Path, layout: Layout, file: str) -> None:
    """Rewrite the file with doubled quotes and no space after a separator, as Arrow needs it."""
    standard, number = data.with_suffix(".standard"), layout.header_row + 1
    with (
        data.open(encoding="utf-8", newline="") as lines,
        standard.open("w", encoding="utf-8", newline="") as copy,
    ):
        rows = split(lines, layout.separator, layout.quotes, strict=True, spaced=layout.is_spaced)
        writer = csv.writer(copy, delimiter=layout.separator)
        try:
            for cells in rows:
                writer.writerow(cells)
                number += 1
        except csv.Error:
            raise csv_quotes.not_closed(number, file) from None
    standard.replace(data)


def _with_faults(rows: pa.Table, faults: Mapping[int, str]) -> pa.Table:
    places = pc.index_in(rows["_row"], pa.array(faults.keys(), pa.int64()))
    reasons = pc.coalesce(pa.array(faults.values()).take(places), rows["_fault"])
    return rows.set_column(rows.schema.get_field_index("_fault"), "_fault", reasons)


class _Parser:
    """Merges the rows that Arrow parses with the irregular ones that it skips, in file order."""

    def __init__(self, layout: Layout, file: str, misquoted: Mapping[int, str]) -> None:
        self._layout = layout
        self._file = file
        self._misquoted = misquoted
        # The number and text of each row that Arrow has skipped for its number of fields.
        self._irregular: deque[tuple[int, str]] = deque()
        self._next_row = layout.header_row + 1
        texts = [(name, pa.string()) for name in (*layout.names, "_fault", "_text")]
        self.schema = pa.schema([*texts, ("_row", pa.int64())])

    def groups(self, data: Path) -> Iterator[pa.Table]:
        """The file's rows, in tables of the size of a row group."""
        group, written = [self._no_rows()], 0
        for table in self._tables(data):
            group.append(table)
            # Hold back the last two, so that a footer is seen together with the rows above it.
            if sum(part.nbytes for part in group[:-2]) > _ROW_GROUP_BYTES:
                full = pa.concat_tables(group[:-2])
                yield full
                written += len(full)
                del group[:-2]
        yield self._mark_footer(pa.concat_tables(group), written)

    def _mark_footer(self, end: pa.Table, rows_before: int) -> pa.Table:
        """Give the last row a fault if it is a total or a count. Notes below it are passed over."""
        first = max(len(end) - csv_footer.MAX_ROWS - 1, 0)
        last_rows = end.slice(first).to_pylist()
        cells = [tuple(row[name] for name in self._layout.names) for row in last_rows]
        # If several rows start with `Total`, that is a category and no footer.
        totals = pc.match_substring_regex(end[0].combine_chunks(), csv_footer.TOTAL)
        for n in range(len(cells) - 1, 0, -1):
            at = first + n
            if totals.true_count == 1 and totals[at].as_py() and csv_footer.is_total(cells[n]):
                fault = "it is a row of totals"
            elif csv_footer.is_count(cells[n], rows_before + at, cells[n - 1]):
                fault = "it is a count of the rows"
            elif csv_footer.is_note(cells[n]):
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
                    invalid_row_handler=self._skip_irregular,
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
        while self._irregular:
            count = min(len(self._irregular), 50_000)
            yield self._parse_irregular([self._irregular.popleft() for _ in range(count)])

    def _skip_irregular(self, row: Any) -> str:
        self._irregular.append((row.number + self._layout.header_row, row.text))
        return "skip" if len(self._irregular) < _MAX_IRREGULAR_IN_A_ROW else "error"

    def _table(self, batch: pa.RecordBatch) -> pa.Table:
        """A batch's rows and the irregular rows among them, without empty rows and headers."""
        numbers, irregular = self._number_rows(len(batch))
        named = len(self._layout.names)
        nulls = pa.nulls(len(batch), pa.string())
        values = (batch.columns + [nulls] * named)[:named]
        table = pa.Table.from_arrays([*values, nulls, nulls, numbers], schema=self.schema)

        dropped = _blank(values)
        if named > 1:
            dropped = pc.or_(dropped, _headers(values, self._layout.written))
        # Arrow has accepted these, but they have a misplaced quote or a value past the last column.
        suspect = pc.is_null(numbers)  # none so far
        if self._misquoted:
            suspect = pc.is_in(numbers, pa.array(self._misquoted.keys(), pa.int64()))
        if batch.num_columns > named:
            suspect = pc.or_(suspect, pc.invert(_blank(batch.columns[named:])))
        if suspect.true_count:
            rows = zip(*batch.filter(suspect).to_pydict().values(), strict=True)
            lines = map(self._join, rows)
            irregular += zip(numbers.filter(suspect).to_pylist(), lines, strict=True)
            dropped = pc.or_(dropped, suspect)

        if dropped.true_count:
            table = table.filter(pc.invert(dropped))
        parsed = self._parse_irregular(irregular)
        return pa.concat_tables([table, parsed]).sort_by("_row") if len(parsed) else table

    def _number_rows(self, count: int) -> tuple[pa.Int64Array, list[tuple[int, str]]]:
        """The numbers of the next `count` parsed rows, and the skipped rows among them."""
        first, skipped = self._next_row, []
        self._next_row += count
        while self._irregular and self._irregular[0][0] < self._next_row:
            skipped.append(self._irregular.popleft())
            self._next_row += 1
        numbers = pa.arange(first, self._next_row)
        if skipped:
            is_skipped = pc.is_in(numbers, pa.array([number for number, _ in skipped]))
            numbers = numbers.filter(pc.invert(is_skipped))
        return numbers, skipped

    def _parse_irregular(self, irregular: list[tuple[int, str]]) -> pa.Table:
        """A row is good if it only has extra empty fields at its end. Most others get a fault."""
        names, rows = self._layout.names, []
        for number, line in irregular:
            cells = next(iter(split([line], self._layout.separator)), [])
            filled = len(trimmed(cells))
            if not filled:
                continue
            if number in self._misquoted:
                row = {"_fault": csv_quotes.FAULT, "_text": self._misquoted[number]}
            elif filled > len(names):
                row = {"_fault": _miscount(names, filled), "_text": line}
            elif len(cells) < len(names) and not self._layout.pads_short_rows:
                row = {"_fault": f"{_miscount(names, len(cells))}. {_PAD}", "_text": line}
            elif len(names) > 1 and trimmed(cells) == self._layout.written:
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
    """The rows that repeat the header, as joined files do. They may keep a byte order mark."""
    bare = (pc.utf8_trim(column, ' "\ufeff') for column in columns)
    return _all(map(_equal, bare, written))


def _equal(cells: pa.StringArray, name: str) -> pa.BooleanArray:
    # Not `pc.equal()`: given a Python value, it imports pandas, which is slower than a small load.
    is_name = pc.match_like(cells, re.sub(r"[\\%_]", r"\\\g<0>", name))
    return pc.coalesce(is_name, pc.is_valid(cells) if name else pc.is_null(cells))


def _all(masks: Iterator[pa.BooleanArray]) -> pa.BooleanArray:
    """The rows that are true in every mask. It stops as soon as none is left."""
    for every in itertools.accumulate(masks, pc.and_):
        if not every.true_count:
            break
    return every

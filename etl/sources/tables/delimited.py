"""Parses a CSV into a Parquet file of text.

Arrow parses, because DuckDB's reader refuses mixed line ends and does not count empty rows.
"""

import csv
import io
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from etl.core.errors import EtlError
from etl.sources.tables import footer, text
from etl.sources.tables.layout import Layout, split, trimmed

# Arrow lets a quote run to the end of the file. This last line is then no row of its own.
_END = "\x04\x03\x04"
_MAX_MISFITS_IN_A_ROW = 1_000_000
_ROW_GROUP_BYTES = 16 << 20


def convert(chunks: Iterator[str], layout: Layout, file: str, to: Path) -> int:
    """Write the data that follows the header, and return the number of rows."""
    data = to.with_suffix(".csv")
    _copy(chunks, data, file)
    if layout.is_spaced:
        with (tight := to.with_suffix(".tight")).open("w", encoding="utf-8", newline="") as copy:
            csv.writer(copy, delimiter=layout.separator).writerows(_strictly(data, layout, file))
        tight.replace(data)
    parser = _Parser(layout, file)
    count = 0
    with pyarrow.parquet.ParquetWriter(to, parser.schema, write_statistics=False) as writer:
        for group in parser.groups(data):
            writer.write_table(group)
            count += len(group)
    if parser.doubts_quotes:
        deque(_strictly(data, layout, file), maxlen=0)
    data.unlink()
    return count


def _copy(chunks: Iterator[str], to: Path, file: str) -> None:
    unbroken, last = 0, ""
    with to.open("w", encoding="utf-8", newline="") as copy:
        for chunk in chunks:
            unbroken = 0 if "\n" in chunk or "\r" in chunk else unbroken + len(chunk)
            if unbroken > text.MAX_ROW_BYTES:
                raise text.too_long(file)
            copy.write(last)
            last = chunk
        # Windows' `copy a.csv+b.csv` ends the file with Ctrl-Z.
        copy.write(last.removesuffix("\x1a") + f"\n{_END}\n")


class _Parser:
    def __init__(self, layout: Layout, file: str) -> None:
        self._layout = layout
        self._file = file
        # Rows that Arrow passed over for their number of fields, by number, with their text.
        self._misfits: deque[tuple[int, str]] = deque()
        self._next_row = layout.header_row + 1
        self.doubts_quotes = False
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
                    null_values=["", _END],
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
        self.doubts_quotes = self.doubts_quotes or any(map(self._may_hold_rows, batch.columns))

        named = len(self._layout.names)
        nothing = pa.nulls(len(batch), pa.string())
        table = pa.Table.from_arrays(
            [*batch.columns[:named], nothing, nothing, numbers], schema=self.schema
        )
        unwanted = _blank(batch.columns[:named])
        if named > 1:
            unwanted = pc.or_(unwanted, _headers(batch.columns[:named], self._layout.names))
        if batch.columns[named:] and not pc.all(tidy := _blank(batch.columns[named:])).as_py():
            overfull = pc.invert(tidy)
            rows = zip(*batch.filter(overfull).to_pydict().values(), strict=True)
            misfits += zip(numbers.filter(overfull).to_pylist(), map(self._join, rows), strict=True)
            unwanted = pc.or_(unwanted, overfull)
        if unwanted.true_count:
            table = table.filter(pc.invert(unwanted))
        if misfits and len(mended := self._mended(misfits)):
            table = pa.concat_tables([table, mended]).sort_by("_row")
        return table

    def _mended(self, misfits: list[tuple[int, str]]) -> pa.Table:
        """Rows that differ only by empty fields at the end are good. The others have a fault."""
        names, rows = self._layout.names, []
        for number, line in misfits:
            self.doubts_quotes |= "\n" in line or "\r" in line
            cells = next(iter(split([line], self._layout.separator)), [])
            if line == _END or not (filled := len(trimmed(cells))):
                continue
            if filled <= len(names) <= len(cells):
                row = {name: cell or None for name, cell in zip(names, cells, strict=False)}
            else:
                found = filled if filled > len(names) else len(cells)
                fault = f"the header has {len(names)} fields and this row has {found}"
                row = {"_fault": fault, "_text": line}
            rows.append({**row, "_row": number})
        return pa.Table.from_pylist(rows, self.schema) if rows else self._no_rows()

    def _no_rows(self) -> pa.Table:
        return pa.Table.from_batches([], self.schema)

    def _join(self, cells: tuple[str | None, ...]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._layout.separator).writerow(cells)
        return line.getvalue().removesuffix("\r\n")

    def _may_hold_rows(self, column: pa.StringArray) -> bool:
        """Whether a value could be whole rows that a stray quote has swallowed."""
        content = column.buffers()[2].to_pybytes()
        if b"\n" not in content and b"\r" not in content:
            return False
        broken = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
        separators = pc.max(pc.count_substring(broken, self._layout.separator)).as_py() or 0
        return _END.encode() in content or separators >= self._layout.width - 1


def _blank(columns: list[pa.StringArray]) -> pa.BooleanArray:
    """The rows with nothing but spaces in these columns."""
    return _all(pc.or_kleene(pc.is_null(column), pc.utf8_is_space(column)) for column in columns)


def _headers(columns: list[pa.StringArray], names: list[str]) -> pa.BooleanArray:
    """The rows that repeat the header, as in files that were joined, byte order mark and all."""
    bare = (pc.utf8_trim(column, ' "\ufeff') for column in columns)
    # A column with no name in the header has been given its number.
    written = ("" if name == f"column_{n}" else name for n, name in enumerate(names, 1))
    return _all(
        pc.fill_null(pc.equal(cells, name), not name)
        for cells, name in zip(bare, written, strict=True)
    )


def _all(masks: Iterator[pa.BooleanArray]) -> pa.BooleanArray:
    for every in itertools.accumulate(masks, pc.and_):
        if not every.true_count:
            break
    return every


def _strictly(data: Path, layout: Layout, file: str) -> Iterator[list[str]]:
    """The rows, up to a quote that is badly closed: nobody can tell where they are after that."""
    row = layout.header_row + 1
    with data.open(encoding="utf-8", newline="") as lines:
        try:
            for cells in split(lines, layout.separator, strict=True, spaced=layout.is_spaced):
                yield cells
                row += 1
        except csv.Error:
            raise EtlError(
                f"Row {row:,} of {file} has a quote that is not closed at the end of its field. "
                'Close it, and write a quote within a quoted field twice ("").'
            ) from None

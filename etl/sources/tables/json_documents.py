"""Reads JSON documents whose rows are a list somewhere within them, as in `{"data": [...]}`.

Such a document may be larger than memory, so it is not parsed. NumPy finds its brackets and commas,
and Python looks only at those that lie outside the rows.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etl.core.errors import EtlError
from etl.sources.tables import columns

_LONGEST_NAME_BYTES = 4096


def items(chunks: Iterable[str], records: str, file: str) -> Iterator[str]:
    """Yield the items of the list at the path `records`, as JSON lines."""
    wanted = records.split(".")
    # The current position: for each open bracket, the name of a member or the number of an item.
    path: list[str | int] = []
    # The text since the last sign. Before a colon, it is a member's name.
    name = b""
    documents = lists = 0
    is_in_list = False
    for content, places in _outer_signs(chunks, len(wanted)):
        found = []
        for start, end in itertools.pairwise([-1, *places, len(content)]):
            between, sign = content[start + 1 : end], content[end : end + 1]
            if is_in_list:
                found.append(between + b"\n" if sign else between)
            name = (name + between[-_LONGEST_NAME_BYTES:])[-_LONGEST_NAME_BYTES:]
            if not sign:  # the end of the chunk
                break
            is_in_list = sign == b"[" and list(map(str, path)) == wanted
            if is_in_list:
                lists += 1
            if sign in b"[{":
                if not path:
                    documents += 1
                path.append(0 if sign == b"[" else "")
            elif sign in b"]}":
                del path[-1:]
            elif path and sign == b":":
                path[-1] = _decoded(name, file)
            elif path and isinstance(path[-1], int):
                path[-1] += 1
            name = b""
        yield b"".join(found).decode()
    if path:
        raise EtlError(f"{file} is not valid JSON, or is cut short: a bracket is never closed.")
    if lists != documents:
        raise EtlError(
            f'{file} has a document with no list at records="{records}". '
            "Look at the file, and mend it or the path."
        )


def _outer_signs(chunks: Iterable[str], levels: int) -> Iterator[tuple[bytes, list[int]]]:
    """Yield each chunk, and the places of the brackets, commas and colons of its outer `levels`.

    The commas one level deeper, which separate the rows, become the chunk's only line ends.
    """
    import numpy

    depth, is_in_string, held = 0, False, ""
    for chunk in chunks:
        # A backslash stays with the character that it escapes.
        whole = (held + chunk).rstrip("\\")
        held = (held + chunk)[len(whole) :]
        content = whole.encode().translate(bytes.maketrans(b"\r\n", b"  "))
        unescaped = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        characters = numpy.frombuffer(unescaped, numpy.uint8)
        places = numpy.flatnonzero(numpy.isin(characters, list(b'"[]{},:')))
        is_quote = characters[places] == ord('"')
        # A sign is within a string if an odd number of quotes came before it.
        is_string = is_quote | ((numpy.cumsum(is_quote) + is_in_string) % 2 == 1)
        places = places[~is_string]
        signs = characters[places]
        opens, closes = numpy.isin(signs, list(b"[{")), numpy.isin(signs, list(b"]}"))
        depths = depth + numpy.cumsum(opens) - numpy.cumsum(closes)
        lines = numpy.frombuffer(content, numpy.uint8).copy()
        lines[places[(depths == levels + 1) & (signs == ord(","))]] = ord("\n")
        yield lines.tobytes(), places[depths - opens <= levels].tolist()
        depth += int(opens.sum() - closes.sum())
        is_in_string ^= bool(is_quote.sum() % 2)


def _decoded(name: bytes, file: str) -> str:
    try:
        return str(json.loads(name))
    except ValueError:
        shown = name.strip()[:80].decode(errors="replace")
        raise EtlError(f"{file} is not valid JSON: {shown!r} cannot name a member.") from None


def refuse_nested_rows(start: str, expect: Sequence[str], file: str) -> None:
    """Raise if the text is one document that would load as a single row, yet may hold many."""
    try:
        document = json.loads(start)
    except (ValueError, RecursionError):
        return
    if isinstance(document, list):
        # A list is the rows, except for [{paging}, [rows]], as the World Bank sends it, and
        # [{"data": [rows]}].
        kinds = list(map(type, document))
        is_wrapper = kinds == [dict] and set(map(type, document[0].values())) == {list}
        if kinds != [dict, list] and not is_wrapper:
            return
        document = {str(len(document) - 1): document[-1]}
    wanted = set(map(columns.key, expect))

    def matches(row: object) -> int:
        return len(wanted.intersection(map(columns.key, row))) if isinstance(row, dict) else 0

    # For each list that could be the rows: its expected names, its length and its path.
    candidates = [
        (matches(found[0]) if found else 0, len(found), path)
        for path, found in _lists(document, "")
        if not found or isinstance(found[0], dict | list)
    ]
    best_matches, _, best_path = max(candidates, default=(-1, 0, ""))
    one_row = 'If the document is one row, state etl.Spelling(records="").'
    if best_matches >= matches(document):
        raise EtlError(
            f"{file} is one JSON document, with a list at {best_path}. If that list has the rows, "
            f'state etl.Spelling(records="{best_path}"). {one_row}'
        )
    if len(document) > 1 and all(isinstance(value, dict | list) for value in document.values()):
        raise EtlError(
            f"{file} is one JSON document, whose members may be columns or rows. Save it as a "
            f'list of objects (in pandas, orient="records"). {one_row}'
        )


def _lists(document: dict[str, Any], above: str) -> Iterator[tuple[str, list[Any]]]:
    """Each list in the document's nested objects, with its path."""
    for name, value in document.items():
        if isinstance(value, list):
            yield above + name, value
        elif isinstance(value, dict) and above.count(".") < 64:
            yield from _lists(value, f"{above}{name}.")

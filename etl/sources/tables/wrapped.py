"""JSON documents whose rows are a list somewhere within them, as in `{"data": [...]}`."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etl.core.errors import EtlError
from etl.sources.tables import columns

_LONGEST_NAME_BYTES = 4096


def items(chunks: Iterable[str], records: str, file: str) -> Iterator[str]:
    """The text of the items of each document's list, one to a line. No document is held whole."""
    wanted = records.split(".")
    # The way to the present place: for each open bracket, a member's name or an item's number.
    path: list[str | int] = []
    name, documents, lists = b"", 0, 0
    is_in_list = False
    for content, places in _outlined(chunks, len(wanted)):
        found = []
        for start, end in itertools.pairwise([-1, *places, len(content)]):
            between, sign = content[start + 1 : end], content[end : end + 1]
            if is_in_list:
                found.append(between + b"\n" * bool(sign))
            name = (name + between[-_LONGEST_NAME_BYTES:])[-_LONGEST_NAME_BYTES:]
            if not sign:
                break
            is_in_list = sign == b"[" and list(map(str, path)) == wanted
            lists += is_in_list
            if sign in b"[{":
                documents += not path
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


def _outlined(chunks: Iterable[str], levels: int) -> Iterator[tuple[bytes, list[int]]]:
    """Each chunk, with the places of the brackets, commas and colons of its outer `levels`.

    The chunk has a line end for each comma of the next level, and no other.
    """
    import numpy

    depth, is_in_text, held = 0, False, ""
    for chunk in chunks:
        # A backslash stays with the character that it escapes.
        whole = (held + chunk).rstrip("\\")
        held = (held + chunk)[len(whole) :]
        content = whole.encode().translate(bytes.maketrans(b"\r\n", b"  "))
        unescaped = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        characters = numpy.frombuffer(unescaped, numpy.uint8)
        places = numpy.flatnonzero(numpy.isin(characters, list(b'"[]{},:')))
        is_quote = characters[places] == ord('"')
        is_text = is_quote | ((numpy.cumsum(is_quote) + is_in_text) % 2 == 1)
        places = places[~is_text]
        signs = characters[places]
        opens, closes = numpy.isin(signs, list(b"[{")), numpy.isin(signs, list(b"]}"))
        depths = depth + numpy.cumsum(opens) - numpy.cumsum(closes)
        lines = numpy.frombuffer(content, numpy.uint8).copy()
        lines[places[(depths == levels + 1) & (signs == ord(","))]] = ord("\n")
        yield lines.tobytes(), places[depths - opens <= levels].tolist()
        depth += int(opens.sum() - closes.sum())
        is_in_text ^= bool(is_quote.sum() % 2)


def _decoded(name: bytes, file: str) -> str:
    try:
        return str(json.loads(name))
    except ValueError:
        shown = name.strip()[:80].decode(errors="replace")
        raise EtlError(f"{file} is not valid JSON: {shown!r} cannot name a member.") from None


def require_rows(start: str, expect: Sequence[str], file: str) -> None:
    """Raise if the text is one document that would load as a single row and may hold many."""
    try:
        document = json.loads(start)
    except (ValueError, RecursionError):
        return
    if isinstance(document, list):
        # The World Bank's replies are a page's description followed by its rows.
        kinds = list(map(type, document))
        is_wrapper = kinds == [dict] and set(map(type, document[0].values())) == {list}
        if kinds != [dict, list] and not is_wrapper:
            return
        document = {str(len(document) - 1): document[-1]}
    wanted = set(map(columns.key, expect))

    def matches(row: object) -> int:
        return len(wanted.intersection(map(columns.key, row))) if isinstance(row, dict) else 0

    own = matches(document)
    lists = [
        (matches(found and found[0]), len(found), path)
        for path, found in _lists(document, "")
        if not found or isinstance(found[0], dict | list)
    ]
    one_row = 'If the document is one row, state etl.Spelling(records="").'
    if lists and (best := max(lists))[0] >= own:
        raise EtlError(
            f"{file} is one JSON document, with a list at {best[2]}. If that list has the rows, "
            f'state etl.Spelling(records="{best[2]}"). {one_row}'
        )
    if len(document) > 1 and all(isinstance(value, dict | list) for value in document.values()):
        raise EtlError(
            f"{file} is one JSON document, whose members may be columns or rows. Save it as a "
            f'list of objects (in pandas, orient="records"). {one_row}'
        )


def _lists(document: dict[str, Any], above: str) -> Iterator[tuple[str, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, list):
            yield above + name, value
        elif isinstance(value, dict) and above.count(".") < 64:
            yield from _lists(value, f"{above}{name}.")

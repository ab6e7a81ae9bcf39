"""A bad address, login, declaration or reply gets a message that names it, and loses nothing."""

from pathlib import Path

from tests.sources.databases.support import on
from tests.support.relay import Relay
from tests.support.running import free_port

THINGS = (
    "CREATE TABLE things (id int PRIMARY KEY, word varchar(20))",
    "INSERT INTO things VALUES (1, 'a'), (2, 'a'), (3, NULL)",
)


@on("postgres", "mariadb")
def test_a_bad_address_or_login(source):
    source.execute(*THINGS)
    scheme, port, name = source.url.partition(":")[0], source.server.port, source.database
    for url, complaint in {
        f"{scheme}://nobody:hunter2@127.0.0.1:{port}/{name}": "the password in the source setting",
        f"{scheme}://me:hunter2@127.0.0.1:{free_port()}/{name}": "Check that the server is running",
        f"{scheme}://me:hunter2@127.0.0.1:{port}": "The source setting is not a URL",
        f"{source.url}?pasword=hunter2": "? of the source URL"
        if scheme != "mysql"
        else "unknown option",
        f"{source.url}_other": "source setting",
        "oracle://me:hunter2@127.0.0.1/db": "has to start with postgresql://",
        "me:hunter2@127.0.0.1/db": "has to start with postgresql://",
    }.items():
        source.use(url)
        message = source.refusal()
        assert complaint in message and "hunter2" not in message, url
    source.use(source.url)
    assert len(source.sync()) == 3


@on("sqlite")
def test_a_bad_file(source):
    assert "There is no file" in source.refusal()
    assert not Path("source.db").exists()
    Path("source.db").write_text("id,word\n" * 100)
    assert "not a database. Check that it is a whole SQLite file" in source.refusal()
    source.use("sqlite://source.db")
    assert "sqlite:///relative/file.db" in source.refusal()


def test_a_bad_declaration(source):
    source.execute(*THINGS)
    before = source.sync()
    query = "source_table, source_query = None, {!r}".format
    for lines, complaint in [
        (["source_table = 'thing'"], "Correct the name"),
        (["source_columns = ['id', 'wort']"], "Correct the name"),
        (["source_columns = ['word']"], "The key needs the column id"),
        (["source_query = 'SELECT 1'"], "either a source_table or a source_query"),
        (["cursor = 'stamp'"], "The cursor needs the column stamp"),
        (["cursor = 'id'", "overlap = timedelta(1)"], "has to be a whole number"),
        (["cursor = 'id'", "primary_key = ()"], "needs a primary_key"),
        (
            [query("SELECT word FROM things WHERE id < 3"), "primary_key = 'word'"],
            "repeats, at (a)",
        ),
        ([query("SELECT word FROM things WHERE id > 1"), "primary_key = 'word'"], "is NULL"),
        ([query("DELETE FROM things RETURNING id")], "syntax"),
    ]:
        source.declare(*lines)
        assert complaint in source.refusal(), lines
    assert (source.table(), source.batches.count()) == (before, 1)
    assert len(source.execute("SELECT * FROM things")) == 3


@on("postgres", "mariadb")
def test_a_reply_that_breaks_off_or_stalls_stores_nothing(source):
    rows = ", ".join(f"({key}, 'a word')" for key in range(5000))
    source.execute(THINGS[0], f"INSERT INTO things VALUES {rows}")
    for stalls, complaint in [(False, "The connection broke"), (True, "did not answer in time")]:
        with Relay(source.server.port, limit=30_000, stalls=stalls) as relay:
            url = source.url.replace(str(source.server.port), str(relay.port))
            source.use(f"{url}?timeout=1" if stalls else url)
            assert complaint in source.refusal()
        assert source.batches.count() == 0


@on("mariadb")
def test_a_row_too_large_for_the_server_to_send_is_not_taken_for_null(source):
    source.execute(
        "CREATE TABLE things (id int PRIMARY KEY, picture longblob)",
        "INSERT INTO things VALUES (1, repeat('x', @@max_allowed_packet DIV 2 + 1))",
    )
    assert "larger than the server's max_allowed_packet" in source.refusal()


@on("sqlite")
def test_another_database_is_another_source(source):
    source.execute(*THINGS)
    source.sync()
    Path("source.db").rename("other.db")
    source.use("sqlite:///other.db")
    assert "--same-source FetchThings" in source.refusal()


@on("sqlite")
def test_text_that_is_not_utf8(source):
    source.execute(*THINGS, "UPDATE things SET word = CAST(x'e9' AS TEXT) WHERE id = 2")
    assert "The column word has text that is not UTF-8" in source.refusal()


@on("sqlite")
def test_a_load_with_another_key_than_its_sources_would_keep_deleted_rows(source):
    source.execute(*THINGS)
    source.declare(load='primary_key = "word"')
    assert "tells changes and deletions by (id)" in source.refusal()
    source.declare(load='primary_key = "ID"')
    assert len(source.sync()) == 3

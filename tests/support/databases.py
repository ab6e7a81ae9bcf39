"""Throw-away PostgreSQL and MariaDB servers on loopback, and empty warehouses for tests."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.running import free_port, program, wait_until

AS_ROOT = os.geteuid() == 0
KINDS = ["duckdb", "postgresql", "mariadb"]
WITH_HIVE = pytest.mark.parametrize(
    "warehouse_url", [*KINDS, pytest.param("hive", marks=pytest.mark.hive)], indirect=True
)
SERVERS_IN_SOAK = pytest.mark.parametrize(
    "warehouse_url",
    [KINDS[0], *(pytest.param(kind, marks=pytest.mark.soak) for kind in KINDS[1:])],
    indirect=True,
)
_POOLED = pytest.param("pgbouncer", marks=pytest.mark.soak)
WITH_POOLER = pytest.mark.parametrize("warehouse_url", [*KINDS, _POOLED], indirect=True)
WITH_HIVE_AND_POOLER = pytest.mark.parametrize(
    "warehouse_url", [*KINDS, _POOLED, pytest.param("hive", marks=pytest.mark.hive)], indirect=True
)


class Server:
    """A child process with a folder of its own. As a context manager it starts, and is removed.

    A server that is not `durable` skips flushing, which tests do not need and benchmarks do.
    """

    stop_signal = signal.SIGTERM

    def __init__(self, *, durable=False, options=()):
        self.durable = durable
        self.options = list(options)
        self.port = free_port()
        self._numbers = itertools.count(1)
        self._process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="etl-server-"))
        try:
            self._install()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self._process = self._spawn(self._command(), stdout=output, stderr=output)
        wait_until(lambda: self._process.poll() is not None or self._answers(), seconds=180)
        assert self._process.poll() is None, log.read_text()[-4000:]

    def stop(self):
        """Stop at once, with no regard for open transactions."""
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        """The server takes connections, and answers none."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def restart(self):
        self.stop()
        self.start()

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"etl{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def execute(self, sql, database=None):
        """Run a statement as an outside program would, and return its rows."""
        with contextlib.closing(self.connect(database)) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else []

    def _answers(self):
        try:
            return self.execute("SELECT 1")
        except Exception:
            return False

    def _spawn(self, command, **options):
        return subprocess.Popen(command, cwd=self.folder, **options)

    def _run(self, *command):
        with self._spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output = process.communicate()[0]
        assert process.returncode == 0, output.decode()


class Postgres(Server):
    """The user `test` needs no password. Any other role does."""

    stop_signal = signal.SIGQUIT

    @staticmethod
    def program(name):
        return program(name, "postgresql", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))

    def url(self, database):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def client(self, database):
        """The command line of psql."""
        return [self.program("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", self.url(database)]

    def connect(self, database=None):
        import psycopg2

        connection = psycopg2.connect(self.url(database or "postgres"))
        connection.autocommit = True
        return connection

    def _install(self):
        if AS_ROOT:
            shutil.chown(self.folder, "nobody")
        self._run(
            self.program("initdb"), "-D", "data", "-U", "test", "-E", "UTF8", "--locale=C", "-N"
        )
        (self.folder / "data/pg_hba.conf").write_text(
            "host all test 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def _command(self):
        return [
            self.program("postgres"),
            *("-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""),
            *([] if self.durable else ["--fsync=off"]),
            *self.options,
        ]

    def _spawn(self, command, **options):
        # PostgreSQL refuses to run as root.
        return super()._spawn(command, user="nobody" if AS_ROOT else None, **options)


class PgBouncer(Server):
    """In transaction mode, before a PostgreSQL server. It hands out its connections in turn."""

    def __init__(self, postgres, pool_size=8):
        super().__init__()
        self._postgres = postgres
        self._pool_size = pool_size

    url = Postgres.url
    connect = Postgres.connect

    def new_database(self):
        return self.url(self._postgres.new_database().rpartition("/")[2])

    def _install(self):
        if AS_ROOT:
            shutil.chown(self.folder, "nobody")
        (self.folder / "users").write_text('"test" ""\n')
        (self.folder / "settings.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = trust\nauth_file = users\npool_mode = transaction\n"
            f"default_pool_size = {self._pool_size}\nserver_round_robin = 1\n"
            # Each test has a database, and so a pool, of its own.
            "server_idle_timeout = 5\n"
        )

    def _command(self):
        return [program("pgbouncer", "pgbouncer"), "settings.ini"]

    def _spawn(self, command, **options):
        return super()._spawn(command, user="nobody" if AS_ROOT else None, **options)


class MariaDB(Server):
    """The user `root` needs no password."""

    stop_signal = signal.SIGKILL

    def url(self, database):
        return f"mysql://root@127.0.0.1:{self.port}/{database}"

    def client(self, database):
        """The command line of mariadb."""
        return [
            program("mariadb", "mariadb-client-core"),
            *("--no-defaults", "--local-infile", "-h127.0.0.1", f"-P{self.port}", "-uroot"),
            database,
        ]

    def connect(self, database=None):
        import pymysql

        # For TLS, the driver would spend 30 ms on reading the system's certificates.
        options = {"database": database, "autocommit": True, "ssl_disabled": True}
        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", **options)

    def _common(self):
        return ["--no-defaults", f"--datadir={self.folder}/data", *["--user=root"] * AS_ROOT]

    def _install(self):
        self._run(
            program("mariadb-install-db", "mariadb-server-core"),
            *self._common(),
            *("--auth-root-authentication-method=normal", "--skip-test-db"),
        )

    def _command(self):
        return [
            program("mariadbd", "mariadb-server-core"),
            *self._common(),
            *("--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"),
            *(f"--tmpdir={self.folder}", "--character-set-server=utf8mb4"),
            *([] if self.durable else ["--innodb-flush-log-at-trx-commit=2", "--debug-no-sync"]),
            *self.options,
        ]


@pytest.fixture(scope="session")
def postgres_server():
    # Autovacuum would keep visiting the database of every test that has ended.
    with Postgres(options=["--autovacuum=off", "--full_page_writes=off"]) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_server(postgres_server):
    with PgBouncer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def hive_server():
    from tests.support.spark import Spark

    with Spark() as server:
        yield server


@pytest.fixture
def hive_url(hive_server):
    """A database that etl has yet to create. Mark the test `hive`."""
    return hive_server.new_database()


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database. No setting points to it yet."""
    return postgres_server.new_database()


@pytest.fixture
def pgbouncer_url(pgbouncer_server):
    """An empty PostgreSQL database, reached through PgBouncer."""
    return pgbouncer_server.new_database()


@pytest.fixture
def mariadb_url(mariadb_server):
    """An empty database. No setting points to it yet."""
    return mariadb_server.new_database()


@pytest.fixture(params=KINDS)
def warehouse_url(request, tmp_path, monkeypatch):
    """An empty warehouse of each kind in turn, set as the `warehouse` setting.

    A module marked with WITH_HIVE gets Hive too.
    """
    if request.param == "duckdb":
        url = f"duckdb:///{tmp_path}/data/warehouse.duckdb"
    else:
        url = request.getfixturevalue(f"{request.param.removesuffix('ql')}_url")
    monkeypatch.setenv("ETL_WAREHOUSE", url)
    return url


@pytest.fixture
def outsider(request, warehouse_url):
    """Runs any statement in the warehouse, as a user's own SQL client would."""
    scheme, _, place = warehouse_url.partition("://")

    def execute(sql):
        if scheme == "duckdb":
            import duckdb

            Path(place[1:]).parent.mkdir(exist_ok=True)
            with duckdb.connect(place[1:]) as connection:
                return connection.execute(sql).fetchall()
        kind = {"postgresql": "postgres", "mysql": "mariadb"}.get(scheme, scheme)
        database = place.partition("?")[0].rpartition("/")[2]
        return request.getfixturevalue(f"{kind}_server").execute(sql, database)

    return execute

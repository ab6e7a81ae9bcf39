"""The log monitor against the shell's tools, and its download against OpenSSH's client."""

import hashlib
import shutil
from pathlib import Path

import duckdb
import pyarrow

from benchmarks.measure import Bench, Job, luigi
from etl.core import duck
from tests.support.sshd import Sshd, SshRelay

MB = 1_000_000
# These make 500 MB, and fill one day.
EVENTS = 3_020_000
# These make 25 MB, if all are errors.
ERRORS = 45_000

# An invented Spring Boot log. One event in `$every` is an error, and every fourth error has a
# trace of 20 frames. Each line has a random id, so the log compresses no better than a real one.
_LOG = """
SELECT
    strftime(TIMESTAMP '2026-01-05' + to_milliseconds(i * 28), '%Y-%m-%d %H:%M:%S.%g')
    || if(i % $every = 0, ' ERROR', if(i % 37 = 0, '  WARN', '  INFO'))
    || ' 4127 --- [http-nio-8080-exec-' || hash(i) % 9 || '] c.shop.orders.'
    || ['OrderService   ', 'StockRepository', 'PaymentGateway '][1 + i % 3] || ' : '
    || ['Payment', 'Delivery', 'Invoice', 'Refund', 'Reservation', 'Mail', 'Label'][1 + i % 7]
    || ' for order ' || hash(i) % 1000000 || if(i % $every = 0, ' failed', ' done')
    || ' after ' || hash(i + 1) % 900 || ' ms, request ' || left(md5(i::VARCHAR), 16)
    || if(
        i % (4 * $every) = 0,
        E'\\njava.net.SocketTimeoutException: Read timed out' || repeat(
            E'\\n\\tat org.apache.catalina.core.ApplicationFilterChain.doFilter(Chain.java:116)',
            20
        ),
        ''
    )
FROM range($first, $first + $count) AS events(i)
"""


def append_events(log: Path, first: int, count: int, every: int = 100) -> None:
    log.parent.mkdir(exist_ok=True)
    values = {"first": first, "count": count, "every": every}
    with duck.connect() as db, log.open("a") as file:
        for batch in db.sql(_LOG, params=values).to_arrow_reader(100_000):
            file.write("\n".join(batch[0].to_pylist()) + "\n")


def run(bench: Bench) -> None:
    _nothing_but_errors(bench)
    log = bench.folder / "logs/app.log"
    append_events(log, 0, EVENTS)
    assert 165 < log.stat().st_size / EVENTS < 168, log.stat().st_size
    ours, theirs = bench.in_turn(_whole_run(bench, log, EVENTS), _shell(bench, log))
    bench.ratio("500 MB log: whole run / cp, sha256sum, grep", ours.seconds, theirs.seconds, 2.5)
    bench.limit("500 MB log: peak memory", ours.peak_mib * 2**20 / MB, 400, "MB")

    with Sshd(bench.folder / "sshd").running() as sshd:
        events = _over_sftp(bench, sshd, log)

    append_events(log, events, 10 * EVENTS - events)
    large = bench.once(_whole_run(bench, log, 10 * EVENTS))
    bench.ratio("5 GB log / ten times 500 MB", large.seconds, 10 * ours.seconds, 1.1)
    bench.ratio("5 GB log / 500 MB: peak memory", large.peak_mib, ours.peak_mib, unit="MiB")


def _nothing_but_errors(bench: Bench) -> None:
    log = bench.folder / "errors/app.log"
    append_events(log, 0, ERRORS, every=1)
    small, shell = bench.in_turn(
        _whole_run(bench, log, ERRORS, every=1), _shell(bench, log), rounds=1
    )
    bench.ratio("25 MB of errors: whole run / cp, sha256sum, grep", small.seconds, shell.seconds)
    append_events(log, ERRORS, 3 * ERRORS, every=1)
    large = bench.once(_whole_run(bench, log, 4 * ERRORS, every=1))
    bench.ratio("100 MB of errors / four times 25 MB", large.seconds, 4 * small.seconds, 1.1)
    bench.ratio("100 MB of errors / 25 MB: peak memory", large.peak_mib, small.peak_mib, unit="MiB")
    shutil.rmtree(log.parent)


def _shell(bench: Bench, log: Path) -> Job:
    return Job(
        ["sh", "-c", "cp $0 copy && sha256sum $0 && LC_ALL=C grep -n ERROR $0 > found", log],
        before=lambda: (bench.folder / "copy").unlink(missing_ok=True),
    )


def _whole_run(bench: Bench, log: Path, events: int, every: int = 100) -> Job:
    def check() -> None:
        with duckdb.connect(bench.folder / "data/warehouse.duckdb", read_only=True) as db:
            found = db.execute("SELECT count(*), count(trace) FROM log_errors").fetchone()
        assert found == (events // every, events // (4 * every)), found
        reports = bench.folder.glob("data/reports/logs/*/error_logs.csv")
        assert sum(report.read_bytes().count(b"\n") - 1 for report in reports) == events // every

    argv = luigi("etl.logs", "ErrorReport", "--source", log.parent)
    return Job(argv, before=lambda: _start_over(bench), after=check)


def _over_sftp(bench: Bench, sshd: Sshd, log: Path) -> int:
    """Returns the number of events that the log has afterwards."""

    def fetch(url: str) -> list[object]:
        place = url.replace(f"{sshd.user}@", "")
        return luigi("etl.logs", "FetchLog", "--place", place, "--name", log.name, "--source", url)

    def check() -> None:
        stored = hashlib.sha256()
        for batch in sorted(bench.folder.glob("data/raw/logs/*/bytes/*.zst")):
            stored.update(pyarrow.input_stream(batch).read())
        with log.open("rb") as file:
            assert stored.digest() == hashlib.file_digest(file, "sha256").digest()

    env = sshd.environment("logs")
    options = {
        "IdentityFile": sshd.client / "id_ed25519",
        "IdentityAgent": "none",
        "UserKnownHostsFile": sshd.client / "known_hosts",
        "Port": sshd.port,
    }
    client = ["sftp", "-q", "-F", "none", *(f"-o{key}={value}" for key, value in options.items())]
    ours, theirs = bench.in_turn(
        Job(fetch(sshd.url(log.parent)), env, lambda: _start_over(bench), check),
        Job(
            [*client, f"{sshd.user}@127.0.0.1:{log}", "copy"],
            before=lambda: (bench.folder / "copy").unlink(),
        ),
    )
    bench.ratio("500 MB over SFTP: FetchLog / OpenSSH's sftp", ours.seconds, theirs.seconds, 2.5)

    with SshRelay(sshd) as relay:
        job = Job(fetch(relay.url(log.parent)), env, after=check)
        _start_over(bench)
        bench.once(job)
        size, more = log.stat().st_size, EVENTS // 500
        append_events(log, EVENTS, more)
        relay.sent = 0
        bench.once(job)
        appended = log.stat().st_size - size
        bench.ratio("Bytes on the wire / bytes appended", relay.sent / MB, appended / MB, 1.2, "MB")
    return EVENTS + more


def _start_over(bench: Bench) -> None:
    shutil.rmtree(bench.folder / "data", ignore_errors=True)

"""Whatever goes wrong, the message names it, and the next run ends as an undisturbed one."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.databases import MariaDB, Postgres
from tests.support.running import BIN, command, free_port, program, start

soak = pytest.mark.soak
ETL = shlex.quote(str(BIN / "etl"))
_clean = {}


@pytest.fixture
def clean(sources, contents, monkeypatch, tmp_path_factory):
    """The data folder of an undisturbed run, how long that took, and what it holds."""
    if not _clean:
        folder = tmp_path_factory.mktemp("clean")
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("ETL_DATA_DIR", str(folder))
            began = time.monotonic()
            command("etl", "run")
            _clean.update(folder=folder, seconds=time.monotonic() - began, contents=contents())
    return _clean


@pytest.fixture
def heals(clean, contents):
    def heals():
        output = command("etl", "run")
        assert contents() == clean["contents"]
        assert not list(Path("data").rglob("*.tmp")) + list(Path("data").glob("state/scratch/*"))
        command("etl", "verify")
        return output

    return heals


def with_own_mounts(script):
    """Run a shell script in a mount namespace, which ends with it. Returns what it printed."""
    unshare = [program("unshare", "util-linux"), "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*unshare, "mount -t tmpfs none ."], capture_output=True).returncode:
        pytest.skip("this system lets no user mount a tmpfs")
    return subprocess.run([*unshare, f"({script}) 2>&1"], capture_output=True, text=True).stdout


def test_a_moved_data_folder_needs_no_work(clean, heals):
    shutil.copytree(clean["folder"], "data", copy_function=shutil.copy)
    assert "\nbuilt" not in "\n" + heals().replace("built     FetchCurrent", "").replace(
        "built     LoadCurrent", ""
    ).replace("built     WeatherReport", "")


@soak
def test_damaged_receipts(clean, heals):
    shutil.copytree(clean["folder"], "data")
    for receipt in Path("data").rglob("*.receipt"):
        receipt.write_bytes(receipt.read_bytes()[:40])
    heals()


def test_everything_is_rebuilt_from_the_raw_layer_alone(clean, contents):
    shutil.copytree(clean["folder"] / "raw", "data/raw")
    command("etl", "run", "--offline")
    assert contents() == clean["contents"]


@soak
def test_after_pruning_every_table_can_be_rebuilt(clean, contents, monkeypatch):
    shutil.copytree(clean["folder"], "data")
    monkeypatch.setenv("ETL_PRUNE__STAGED_DAYS", "0")
    assert "staged files" in command("etl", "prune", "--yes")
    assert command("etl", "run", "--offline").count("Nothing to do") == 5
    Path("data/warehouse.duckdb").unlink()
    shutil.rmtree("data/reports")
    command("etl", "run", "--offline")
    assert contents() == clean["contents"]


def test_a_read_only_data_folder(clean):
    shutil.copytree(clean["folder"], "data")
    output = with_own_mounts(
        f"mount --bind -o ro data data; {ETL} run --offline && {ETL} run logs || echo exit $?"
    )
    assert output.count("Nothing to do") == 5
    assert "Read-only file system" in output and "exit 1" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    "kib", [3000, *(pytest.param(n, marks=soak) for n in (40, 300, 900, 1500, 2200, 4500, 6000))]
)
def test_a_full_disk(kib, heals):
    Path("data").mkdir()
    output = with_own_mounts(
        f"mount -t tmpfs -o size={kib}k none data; {ETL} run || echo exit $?; cp -a data kept"
    )
    assert "No space left on device" in output and "exit 1" in output
    assert "Traceback" not in output
    Path("kept").replace("data")
    heals()


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=soak)])
def test_two_runs_at_once(workers, heals):
    with (
        start("etl", "run", "--workers", workers) as one,
        start("etl", "run", "--workers", workers) as other,
    ):
        outputs = [one.communicate()[0], other.communicate()[0]]
    assert (one.returncode, other.returncode) == (0, 0), outputs
    heals()


@soak
@pytest.mark.parametrize("seed", range(8))
def test_ctrl_c(seed, clean, heals):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start("etl", "run", preexec_fn=as_in_a_terminal) as process:
        process.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.4) * clean["seconds"])
        process.send_signal(signal.SIGINT)
        try:
            output = process.communicate(timeout=30)[0]
        finally:
            process.kill()
    assert process.returncode != 0
    assert "Interrupted" in output and "Traceback" not in output
    heals()


@soak
@pytest.mark.parametrize("kind", [Postgres, MariaDB])
@pytest.mark.parametrize("seed", range(3))
def test_a_database_restarted_mid_run(kind, seed, heals, monkeypatch):
    with kind(durable=True) as server:
        monkeypatch.setenv("ETL_WAREHOUSE", server.new_database())
        with start("etl", "run") as process:
            next(line for line in process.stdout if "FetchTrips" in line)
            time.sleep(random.Random(seed).uniform(0, 2))
            server.stop()
            output = process.communicate()[0]
        assert process.returncode == 1
        assert f"127.0.0.1:{server.port}" in output and "Traceback" not in output
        server.start()
        heals()


def test_no_password_reaches_the_output_or_the_data_folder(sources, postgres_server, monkeypatch):
    secret = "s3cret-pl4nted"
    postgres_server.execute(f"CREATE ROLE planted SUPERUSER LOGIN PASSWORD '{secret}'")
    working = postgres_server.new_database().replace("test@", f"planted:{secret}@")
    nowhere = f"planted:{secret}@127.0.0.1:{free_port()}"
    good = {"ETL_WAREHOUSE": working, "ETL_SFGOV__TOKEN": secret, "ETL_WEATHER__API_KEY": secret}
    bad = {
        "ETL_ALERTS__URLS": f"json://{nowhere}/{secret}",
        "ETL_LOGS__SSH__PASSWORD": secret,
        "ETL_MLB__URL": f"http://{nowhere}",
        "ETL_TAXI__WAREHOUSE": f"hive://{nowhere}/etl?upload=sftp://{nowhere}/tmp",
        "ETL_SFGOV__WAREHOUSE": f"mysql://{nowhere}/etl",
        "ETL_WEATHER__CLIMATE_SOURCE": f"http://{nowhere}/climate.csv?key={secret}",
    }
    outputs = [command("etl", "run", env=good)]
    for arguments in ("run", "doctor", "status --alert", "verify"):
        outputs.append(command("etl", *arguments.split(), env=good | bad, code=1))
    outputs.append(command("etl", "history", "--json", env=good))
    outputs.append(
        str(postgres_server.execute("SELECT * FROM _etl_loads", working.rpartition("/")[2]))
    )

    assert not [output for output in outputs if secret in output or "Traceback" in output]
    files = [path for path in Path("data").rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in os.fsencode(path) + path.read_bytes()]

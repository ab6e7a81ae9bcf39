"""Whatever goes wrong, the message names it, and the next run ends as an undisturbed one."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

from etl.demo.server import Response, Server
from tests.support.databases import MariaDB, Postgres
from tests.support.running import BIN, command, free_port, program, start

pytestmark = pytest.mark.fault
soak = pytest.mark.soak
ETL = shlex.quote(str(BIN / "etl"))
SECRET = "s3cret-pl4nted"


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


def assert_no_secret(outputs):
    assert not [output for output in outputs if SECRET in output or "Traceback" in output]
    files = [path for path in Path("data").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in os.fsencode(path) + path.read_bytes()]


def test_no_password_reaches_the_output_or_the_data_folder(sources, postgres_server):
    postgres_server.execute(f"CREATE ROLE planted SUPERUSER LOGIN PASSWORD '{SECRET}'")
    working = postgres_server.new_database().replace("test@", f"planted:{SECRET}@")
    nowhere = f"planted:{SECRET}@127.0.0.1:{free_port()}"
    Path("key").write_text("not a key")
    good = {
        "ETL_WAREHOUSE": working,
        "ETL_SFGOV__TOKEN": SECRET,
        "ETL_SFGOV__DATASETS__CASES__TOKEN": SECRET,
        "ETL_WEATHER__API_KEY": SECRET,
        "ETL_LOGS__SSH__KEY_FILE": "key",
        "ETL_LOGS__SSH__PASSPHRASE": SECRET,
    }
    tls = f"ssl_cert=key&ssl_key=key&ssl_key_password={SECRET}"
    bad = {
        "ETL_ALERTS__URLS": f"json://{nowhere}/{SECRET}",
        "ETL_LOGS__SSH__PASSWORD": SECRET,
        "ETL_MLB__URL": f"http://{nowhere}",
        "ETL_TAXI__WAREHOUSE": f"hive://{nowhere}/etl?upload=sftp://{nowhere}/tmp",
        "ETL_SFGOV__WAREHOUSE": f"mysql://{nowhere}/etl?{tls}",
        "ETL_WEATHER__CLIMATE_SOURCE": f"http://{nowhere}/climate.csv?key={SECRET}",
    }
    outputs = [command("etl", "run", env=good)]
    for arguments in ("run", "doctor", "status --alert", "verify"):
        outputs.append(command("etl", *arguments.split(), env=good | bad, code=1))
    outputs.append(command("etl", "history", "--json", env=good))
    outputs.append(
        str(postgres_server.execute("SELECT * FROM _etl_loads", working.rpartition("/")[2]))
    )
    assert_no_secret(outputs)


def test_no_login_or_key_in_a_sources_url_is_shown_or_kept(sources):
    settings = tomllib.loads(Path("etl.toml").read_text())
    urls = {
        f"ETL_{pipeline}__{key}".upper(): url
        for pipeline in ("mlb", "taxi", "sfgov", "weather")
        for key, url in settings[pipeline].items()
        if key.endswith(("url", "climate_source"))
    }
    urls["ETL_SFGOV__DATASETS__CASES__URL"] = urls["ETL_SFGOV__URL"]
    # Some services take a token as the user's name. Only a whole address can have a query.
    login, query = f"//{SECRET}:{SECRET}@", f"?key={SECRET}"
    good = {
        name: url.replace("//", login) + (query if "WEATHER" in name else "")
        for name, url in urls.items()
    }
    outputs = [command("etl", name, env=good) for name in ("run", "doctor")]
    report = ("--module", "etl.weather", "WeatherReport", "--hot-day", 20, "--local-scheduler")
    outputs.append(command("luigi", *report, "--log-level", "DEBUG", env=good))
    for answer in (Response(status=404), Response.json({"teams": 1})):
        with Server(lambda _, answer=answer: answer) as server:
            bad = dict.fromkeys(urls, f"{server.url.replace('//', login)}/{query}")
            outputs += [command("etl", name, env=bad, code=1) for name in ("run", "doctor")]
    outputs.append(command("etl", "history", "--json", env=good))
    assert_no_secret(outputs)

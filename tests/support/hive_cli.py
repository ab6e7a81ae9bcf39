"""Apache Hive's own compiler and metastore, run with no server from the jars of pyspark 3.5."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.running import program

# Read on import, since each test runs without the ETL_ variables, in a folder of its own.
_JARS = os.environ.get("ETL_TEST_HIVE_JARS") and Path(os.environ["ETL_TEST_HIVE_JARS"]).resolve()
_SETTINGS = {
    # Its optimiser needs Calcite, which pyspark does not ship.
    "hive.cbo.enable": "false",
    "hive.metastore.schema.verification": "false",
    "datanucleus.schema.autoCreateAll": "true",
    "hive.async.log.enabled": "false",
}


class HiveCli:
    """Keeps its metastore in `folder`. It cannot run a job, but can scan a table and EXPLAIN."""

    def __init__(self, folder):
        if not _JARS:
            pytest.skip("ETL_TEST_HIVE_JARS does not name the jars of pyspark 3.5")
        self._folder = folder
        folder.mkdir()

    def run(self, statements):
        """The lines that they print. The first statement that fails, fails the test."""
        script = self._folder / "script.sql"
        script.write_text("".join(f"{statement};\n" for statement in statements))
        folders = ("metastore.warehouse.dir", "exec.scratchdir", "exec.local.scratchdir")
        settings = _SETTINGS | {f"hive.{name}": self._folder / name for name in folders}
        argv = [
            program("java", "default-jre-headless"),
            *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("net", "lang", "util")),
            *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
            # To show that stored times do not depend on the server's zone.
            "-Duser.timezone=America/New_York",
            f"-Djava.io.tmpdir={self._folder}",
            *("-cp", f"{_JARS}/*", "org.apache.hadoop.hive.cli.CliDriver"),
            *(part for item in settings.items() for part in ("--hiveconf", "{}={}".format(*item))),
            *("-v", "-f", script),
        ]
        done = subprocess.run(argv, cwd=self._folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{done.stdout[-1000:]}\n{done.stderr[-3000:]}"
        return done.stdout.splitlines()

"""The one interface to folders: on a disk, on OpenSSH's server and on moto's S3."""

import os
from pathlib import Path

import paramiko
import pytest

from etl import EtlError
from etl.demo.server import Response, Server
from etl.sources import folders
from tests.support.forking import succeeds
from tests.support.places import place_of
from tests.support.running import free_port
from tests.support.s3 import KEY, SECRET

ODD_NAMES = ["a b.csv", "100%25.csv", "x#y?.csv", "Zürich+[1].csv"]


def test_files_are_put_listed_read_and_removed(place):
    Path("new").write_bytes(content := bytes(range(256)) * 5000)
    for name in ODD_NAMES:
        place.put(name, name)
    place.put("empty", b"")
    with folders.opened(place.address) as folder:
        folder.make_folder(folder.at("a/b"))
        for _ in range(2):
            folder.put(Path("new"), folder.at("a/b/ü %41#.bin"))
        assert place.get("a/b/ü %41#.bin") == content
        assert list(folder.entries(folder.at("a/b"))) == ["ü %41#.bin"]
        entries = folder.entries(folder.path)
        kinds = dict.fromkeys([*ODD_NAMES, "empty"], "file") | {"a": "folder"}
        assert {name: status.kind for name, status in entries.items()} == kinds
        for name in ODD_NAMES:
            assert folder.read(folder.at(name)) == name.encode()
            assert folder.status(folder.at(name)).version == entries[name].version
        assert folder.read(folder.at("empty")) == b""
        with folder.open(folder.at("a/b/ü %41#.bin")) as file:
            assert file.read(5, 10**9) == content[5:]
        folder.remove(folder.at("empty"))
        for ask in (folder.read, folder.status, folder.entries):
            with pytest.raises(FileNotFoundError):
                ask(folder.at("empty"))


@pytest.mark.parametrize(
    ("patterns", "found"),
    [
        (["*"], ["B.CSV", "a.csv", "c.txt"]),
        (["*.csv", "a.*"], ["B.CSV", "a.csv"]),
        (["20*/*.csv"], ["2026/d.csv"]),
        (["**/*.csv"], ["2026/01/e.csv", "2026/d.csv", "B.CSV", "a.csv"]),
        (["2026/**"], ["2026/01/e.csv", "2026/d.csv"]),
    ],
)
def test_patterns_pass_over_temporary_files_and_second_names(local, patterns, found):
    unwanted = [".a.csv", "~$a.csv", "f.csv.part", "a.csv~", ".git/g.csv"]
    for name in ["a.csv", "B.CSV", "c.txt", "2026/d.csv", "2026/01/e.csv", *unwanted]:
        local.put(name, "x")
    (local.path / "latest.csv").symlink_to("a.csv")
    (local.path / "2027").symlink_to("2026")
    (local.path / "2026/up").symlink_to("..")
    os.mkfifo(local.path / "pipe.csv")
    assert sorted(folders.matching(folders.Local(local.address), patterns).files) == found


def test_an_object_that_is_replaced_while_it_is_open_is_not_read(request):
    place = place_of("s3", request)
    place.put("a", "old")
    with folders.opened(place.address) as folder, folder.open(folder.at("a")) as file:
        place.put("a", "new")
        with pytest.raises(OSError, match="replaced while it was read"):
            file.read(0, 3)


def test_workers_can_use_s3_after_their_parent_has(request, shop):
    place = place_of("s3", request)
    place.put("a.csv", "id\n1\n")
    shop(f"""
        class Get(etl.FolderFetch):
            min_age = timedelta(0)

            def address(self):
                return "{place.address}"

        class Send(etl.Export):
            def requires(self):
                return Get()

            def address(self):
                return "{place.address}/out/b.csv"
    """)
    with folders.opened(place.address) as folder:
        assert folder.read(folder.at("a.csv")) == b"id\n1\n"
    succeeds("run", "shop:Send", "--workers", 2)
    assert place.get("out/b.csv").split() == [b"id", b"1"]


def test_a_large_object_is_read_in_ranges_and_a_lost_client_is_named(request, monkeypatch):
    monkeypatch.setattr(folders.s3, "_RANGE_BYTES", 4)
    place = place_of("s3", request)
    place.put("a", "0123456789")
    with folders.opened(place.address) as folder, folder.open(folder.at("a")) as file:
        assert list(file.blocks(1, 99)) == [b"1234", b"5678", b"9"]
        folder._store._child.kill()
        with pytest.raises(EtlError, match="was ended"):
            file.read(0, 1)
        assert file.read(0, 1) == b"0"


def test_a_server_without_opensshs_rename_gets_whole_files_too(request, monkeypatch):
    def unsupported(*_):
        raise OSError("Operation unsupported")

    monkeypatch.setattr(paramiko.SFTPClient, "posix_rename", unsupported)
    place = place_of("sftp", request)
    with folders.opened(place.address) as folder:
        for content in ("first", "second"):
            Path("new").write_text(content)
            folder.put(Path("new"), folder.at("a"))
            assert {p.name: p.read_text() for p in place.path.iterdir()} == {"a": content}


@pytest.fixture
def stores(monkeypatch):
    """The arguments of each store that would have been made. No client exists."""
    made = []

    class Store:
        def __init__(self, arguments):
            made.append(arguments)

        def close(self):
            pass

    monkeypatch.setattr(folders.s3, "StoreProcess", Store)
    return made


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"ETL_S3__ACCESS_KEY_ID": KEY},
        {"AWS_SECRET_ACCESS_KEY": SECRET},
        {"ETL_S3__ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_PROFILE": "default"},
    ],
)
def test_without_credentials_no_store_is_made(stores, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(EtlError, match="no credentials for s3://b"), folders.opened("s3://b/in"):
        pass
    assert not stores


def test_only_a_machine_role_leaves_the_credentials_to_obstore(stores, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    own = {"access_key_id": "own", "secret_access_key": "dummy"}
    for options in ({}, own, {"anonymous": True}, {"machine_role": True}):
        with folders.opened("s3://b", folders.S3Options(**options)):
            pass
    *given, role = stores
    assert [store["keys"]["access_key_id"] for store in given] == [KEY, "own", ""]
    assert [store["skip_signature"] for store in given] == [False, False, True]
    assert role["keys"] is None


@pytest.mark.parametrize(
    "address",
    [
        "",
        "ftp://127.0.0.1/in",
        "me:hunter2pass@127.0.0.1/in",
        "me@127.0.0.1:in",
        "sftp:/me:hunter2pass@127.0.0.1/in",
        "sftp://me:hunter2pass@/in",
        "s3://key:hunter2pass@bucket/in",
    ],
)
def test_a_mistyped_address_is_refused_and_not_shown(stores, address):
    with pytest.raises(EtlError, match="address should") as refusal, folders.opened(address):
        pass
    assert "hunter2pass" not in str(refusal.value)


def test_a_wrong_bucket_prefix_or_endpoint_is_named(bucket, monkeypatch):
    def fault(address):
        with pytest.raises(EtlError) as refusal, folders.opened(address) as folder:
            folders.matching(folder, ["*"])
        return str(refusal.value)

    assert "There is no bucket s3://absent" in fault("s3://absent/in")
    assert "No key starts with this prefix" in fault(f"{bucket.address}/in")
    monkeypatch.setenv("ETL_S3__ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("ETL_S3__ATTEMPTS", "1")
    assert "Check s3.endpoint" in fault(bucket.address)


@pytest.mark.parametrize(
    ("response", "said"),
    [
        ((403, f"<Code>SignatureDoesNotMatch</Code>{KEY}"), "403 SignatureDoesNotMatch"),
        ((503, "<Code>SlowDown</Code>"), "answered 503 SlowDown"),
        ((301, ""), "another region"),
        ((200, "<html>Welcome"), "no answer as S3 would"),
    ],
)
def test_a_refusal_by_s3_is_named(response, said):
    with Server(lambda _: Response(response[1].encode(), status=response[0])) as server:
        options = folders.S3Options(
            access_key_id=KEY, secret_access_key=SECRET, endpoint=server.url, attempts=1
        )
        with pytest.raises(EtlError, match=said) as refusal:  # noqa: SIM117
            with folders.opened("s3://b/in", options) as folder:
                folders.matching(folder, ["*"])
    assert KEY not in str(refusal.value)


def test_obstore_signs_with_the_given_keys_and_not_at_all_if_anonymous():
    own = {"access_key_id": KEY, "secret_access_key": SECRET}
    with Server(lambda _: Response(status=403)) as server:
        for given in (own, {**own, "anonymous": True}):
            options = folders.S3Options(endpoint=server.url, attempts=1, **given)
            with pytest.raises(PermissionError), folders.opened("s3://b", options) as folder:
                folder.entries("")
    signed, anonymous = (request.headers.get("Authorization") for request in server.requests)
    assert f"Credential={KEY}/" in signed and anonymous is None


@pytest.mark.parametrize("is_upload", [False, True])
def test_ctrl_c_in_the_middle_of_an_sftp_reply_ends_the_transfer(request, monkeypatch, is_upload):
    place = place_of("sftp", request)
    monkeypatch.setenv("ETL_SSH__TIMEOUT_SECONDS", "2")
    place.put("file", content := b"\xff" * 5_000_000)
    read_packet, replies = paramiko.SFTPClient._read_packet, []

    def cut_the_fifth_reply(client):
        replies.append(None)
        if len(replies) == 5:
            client._read_all(4)
            raise KeyboardInterrupt
        return read_packet(client)

    with pytest.raises(KeyboardInterrupt), folders.opened(place.address) as folder:
        folder.status(path := folder.at("file"))
        monkeypatch.setattr(paramiko.SFTPClient, "_read_packet", cut_the_fifth_reply)
        folder.write(path, content) if is_upload else folder.read(path)
    assert len(replies) == 5 and place.get("file") == content

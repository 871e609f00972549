"""The ways of fsspec's other drivers: FTP against a real server, and others on a local folder."""

import os
import threading

import fsspec
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import ThreadedFTPServer

import kerchive
from stores import kit
from zoo.base import mlp

pytestmark = pytest.mark.once("jax")


@pytest.fixture
def ftp(tmp_path):
    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        lists = True

        def pre_process_command(self, line, command, argument):
            if command in ("MLSD", "LIST", "NLST") and not Handler.lists:
                return self.respond("550 Input/output error.")
            return super().pre_process_command(line, command, argument)

    Handler.authorizer.add_user("me", "secret", str(tmp_path), perm="elradfmw")
    with ThreadedFTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield kit.Store("ftp", f"ftp://me:secret@127.0.0.1:{server.address[1]}/run"), Handler


def test_a_listing_that_ftp_refuses_does_not_pass_for_a_new_run(ftp, tmp_path):
    store, handler = ftp
    assert kerchive.Run(store.folder).list() == []
    kerchive.Run(store.folder).save(1, kit.empty_model())
    before, handler.lists = sorted(os.listdir(tmp_path / "run")), False
    with pytest.raises(kerchive.StoreError, match="Could not list"):
        kerchive.Run(store.folder).list()
    assert sorted(os.listdir(tmp_path / "run")) == before


def registered(driver, tmp_path):
    fsspec.register_implementation("odd", type("Odd", (driver,), {"protocol": "odd"}), clobber=True)
    return kit.Store("fsspec", f"odd://{tmp_path}")


def test_a_replacement_shows_in_whichever_field_a_driver_has(tmp_path):
    class OwnVersionField(kit.PlainFileSystem):
        def ls(self, path, detail=True, **options):
            return [
                {n: item[n] for n in ("name", "size", "type")}
                | {
                    "blob": {
                        "id": item["ino"],
                        "get": f"https://store.invalid/{os.urandom(8).hex()}",
                    }
                }
                for item in super().ls(path)
            ]

    store = registered(OwnVersionField, tmp_path)
    store.save(1, size=kit.MB)
    kerchive.save(mlp(), store.url("stock.keras"))
    assert kerchive.verify(store.url("stock.keras")).tensors
    with kerchive.open(store.url()) as archive:
        kit.save(tmp_path / "model.h5", 2, kit.MB)
        with pytest.raises(kerchive.ChangedError):
            _ = archive.state


def test_a_driver_with_rm_alone_leaves_no_copies(tmp_path):
    class AsDatabricks(kit.PlainFileSystem):
        _rm = fsspec.AbstractFileSystem._rm

        def rm(self, path, recursive=False):
            os.unlink(path)

    store = registered(AsDatabricks, tmp_path)
    for number in range(2):
        store.save(number)
    assert (store.number(), os.listdir(tmp_path)) == (1, ["model.h5"])

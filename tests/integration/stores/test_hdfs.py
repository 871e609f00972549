"""What is particular to HDFS, and to `hadoop fs` as a process of its own."""

import importlib.util

import hdfs_native
import pytest

import kerchive
from servers import processes
from stores import kit

pytestmark = [pytest.mark.once("jax"), pytest.mark.on("hdfs"), pytest.mark.fresh_java]


def path_of(store, name="model.h5"):
    return "/" + store.url(name).split("/", 3)[3]


@pytest.mark.on("hadoop")
def test_without_the_driver_hdfs_urls_go_to_the_command_in_any_locale(store, server, monkeypatch):
    path, find_spec = path_of(store, "é层 [1].h5"), importlib.util.find_spec
    kit.save(server.url + path, 1)
    monkeypatch.setenv("LC_ALL", "C")
    with monkeypatch.context() as patch:
        patch.setattr(
            importlib.util, "find_spec", lambda n: (n != "hdfs_native" and find_spec(n)) or None
        )
        # With no host, only the command's own settings can find the NameNode.
        assert kit.number_in(f"hdfs:{path}") == 1
        kit.save(f"hdfs://{path}", 2)
    assert kit.number_in(server.url + path) == 2


@pytest.mark.on("hdfs", "hadoop")
def test_another_user_is_denied_by_name(store, server, monkeypatch):
    kit.save(server.url + path_of(store), 1)
    hdfs_native.Client(server.url).set_permission(path_of(store), 0o600)
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    for action in (store.number, lambda: store.save(2)):
        with pytest.raises(kerchive.StoreError, match=r"access is denied.*guest"):
            action()


def test_a_replaced_file_keeps_its_permissions(store, server):
    store.save(1)
    (client := hdfs_native.Client(server.url)).set_permission(path_of(store), 0o600)
    store.save(2)
    assert client.get_file_info(path_of(store)).permission == 0o600


def test_replication_block_size_and_umask_apply_to_new_files(store, server):
    store.options = {
        "dfs.replication": 2,
        "dfs.blocksize": "2m",
        "fs.permissions.umask-mode": "027",
    }
    store.save(1)
    status = (client := hdfs_native.Client(server.url)).get_file_info(path_of(store))
    assert (status.replication, status.blocksize, status.permission) == (2, 2 << 20, 0o640)
    assert client.get_file_info(path_of(store, "").rstrip("/")).permission == 0o750


def test_the_next_save_removes_what_a_killed_one_left(store, server, elsewhere):
    def everything():
        return list(hdfs_native.Client(server.url).list_status(path_of(store, "").rstrip("/")))

    assert elsewhere("save_until_killed", store.url(), None) == "SIGKILL"
    assert [item.path.endswith(".kerchive-part") for item in everything()] == [True]
    store.save(1)
    assert [item.path for item in everything()] == [path_of(store)]


def test_a_data_node_that_stops_does_not_hang_a_save(store, server):
    store.save(1)
    options = {"request_deadline": 1}
    with processes.stopped(server.data_node), pytest.raises(kerchive.StoreError, match="no answer"):
        kit.save(store.url(), 2, storage_options=options)
    assert store.number() == 1


def test_the_name_node_may_come_from_options_or_settings(store, server, monkeypatch):
    store.save(1)
    url, port = f"hdfs://{path_of(store)}", int(server.url.rpartition(":")[2])
    for options in ({"host": "127.0.0.1", "port": port}, {"config_dir": server.settings}):
        assert kit.number_in(url, storage_options=options) == 1
    monkeypatch.setenv("HADOOP_CONF_DIR", str(server.settings))
    assert kit.number_in(url) == 1
    with pytest.raises(kerchive.UsageError, match="no option user"):
        kit.number_in(store.url(), storage_options={"user": "me"})

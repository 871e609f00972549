"""Object stores. Each yields a `Server` that holds one empty bucket."""

import base64
import contextlib
import dataclasses
import json
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

from servers.processes import call, free_ports, installed, listens, running

BUCKET = "models"
SECRET = "dummy-secret-for-tests"
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    port: int
    url: str
    # The storage_options for a port, which may be that of a relay.
    options_for: Callable[..., dict]

    @property
    def options(self):
        return self.options_for(self.port)


def s3_options(port, secret=SECRET):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": "tester", "secret": secret}


def s3_client(port):
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="tester",
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )


def _s3_takes_writes(port):
    import botocore.exceptions

    if not listens(port):
        return False
    client = s3_client(port)
    try:
        if not client.list_buckets().get("Buckets"):
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(1 << 20))
        client.delete_object(Bucket=BUCKET, Key="probe")
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False
    return True


@contextlib.contextmanager
def moto(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with running(command, folder / "moto.log", lambda: _s3_takes_writes(port)) as process:
        yield Server(process, port, f"s3://{BUCKET}", s3_options)


def install_seaweedfs():
    def install(folder):
        call("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", "seaweedfs=4.18")

    return installed("seaweedfs-4.18", install) / "bin" / "weed"


@contextlib.contextmanager
def seaweedfs(folder):
    tester = {
        "name": "tester",
        "credentials": [{"accessKey": "tester", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [tester]}))
    roles = ("s3", "master", "volume", "filer")
    flags = [f"-{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = [
        *(install_seaweedfs(), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=100"),
        *("-volume.minFreeSpace=0", "-s3", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    try:
        with running(command, folder / "weed.log", lambda: _s3_takes_writes(ports[0])) as process:
            yield Server(process, ports[0], f"s3://{BUCKET}", s3_options)
    finally:
        # It has a socket there for each port, whatever TMPDIR says.
        for port in ports:
            for file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                file.unlink()


def azure_options(port, secret=SECRET):
    return {
        "connection_string": "DefaultEndpointsProtocol=http;AccountName=test;"
        f"AccountKey={base64.b64encode(secret.encode()).decode()};"
        f"BlobEndpoint=http://127.0.0.1:{port}/test;"
    }


def install_azurite():
    def install(folder):
        quiet = ("--ignore-scripts", "--no-audit", "--no-fund")
        call("npm", "install", "--prefix", folder, *quiet, "azurite@3.37.0")

    return installed("azurite-3.37.0", install) / "node_modules/azurite/dist/src/blob/main.js"


@contextlib.contextmanager
def azurite(folder):
    from azure.storage.blob import BlobServiceClient

    (port,) = free_ports(1)
    command = [
        *("node", install_azurite(), "--blobHost", "127.0.0.1", "--blobPort", port),
        *("--location", folder, "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    accounts = {"AZURITE_ACCOUNTS": f"test:{AZURE_KEY}"}
    with running(command, folder / "azurite.log", lambda: listens(port), accounts) as process:
        connection = azure_options(port)["connection_string"]
        with BlobServiceClient.from_connection_string(connection) as client:
            client.create_container(BUCKET)
        yield Server(process, port, f"az://{BUCKET}", azure_options)


def gcs_options(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "test"}


@contextlib.contextmanager
def gcs_emulator(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1"]
    with running([*command, "--port", port], folder / "gcs.log", lambda: listens(port)) as process:
        creation = urllib.request.Request(
            f"http://127.0.0.1:{port}/storage/v1/b?project=test",
            json.dumps({"name": BUCKET}).encode(),
            {"Content-Type": "application/json"},
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(creation).close()
        yield Server(process, port, f"gs://{BUCKET}", gcs_options)

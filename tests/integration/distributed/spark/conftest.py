import os
import sys

import pytest

import flavours


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """Default settings, but for the addresses and the folders."""
    import pyspark
    from pyspark.sql import SparkSession

    # The executors must import the same kerchive as the tests do.
    path = filter(None, [*map(str, flavours.IMPORT_PATH), os.environ.get("PYTHONPATH")])
    os.environ |= {
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join(path),
        "SPARK_HOME": os.path.dirname(pyspark.__file__),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(tmp_path_factory.mktemp("spark")),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_WORKER_DIR": str(tmp_path_factory.mktemp("executors")),
        "TPU_SKIP_MDS_QUERY": "1",
    }
    master = "local-cluster[2,1,1024]" if flavours.current() == "jax" else "local[2]"
    builder = SparkSession.builder.master(master).config("spark.ui.enabled", "false")
    session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
    yield session
    session.stop()

"""Spread a DataFrame's rows evenly over the workers, and run the barrier stage that trains."""

import functools
import re
import time
from typing import Any

from pyspark.sql import functions

from kerchive.display import printable
from kerchive.errors import ClusterError, UsageError
from kerchive.spark import task
from kerchive.spark.job import Job, TrainingOutcome, decode_failure
from kerchive.spark.serialized_model import SerializedModel

_TRIES = 4
_EXECUTOR_WAIT_SECONDS = 30


def require_classic(session: Any) -> None:
    if type(session).__module__.startswith("pyspark.sql.connect"):
        raise UsageError(
            "Spark Connect can neither run barrier stages nor broadcast a model. Use a classic "
            "session; on Databricks, that is a cluster in dedicated access mode."
        )


def is_local(session: Any) -> bool:
    return bool(session.sparkContext.master.startswith("local"))


def workers_for(session: Any, num_proc: int | None) -> int:
    """The number of workers. Spark would take ten minutes to say that it has too few slots."""
    context = session.sparkContext
    inner = context._jsc.sc()
    has_executors = not re.fullmatch(r"local(\[.*\])?", context.master)
    is_dynamic = context.getConf().get("spark.dynamicAllocation.enabled", "").strip().lower()
    if has_executors and is_dynamic == "true":
        raise UsageError(
            "Spark cannot run barrier stages under dynamic allocation. Start the session with "
            "spark.dynamicAllocation.enabled=false; on Databricks, turn autoscaling off."
        )
    deadline = time.monotonic() + (_EXECUTOR_WAIT_SECONDS if has_executors else 0)
    while True:
        slots = inner.maxNumConcurrentTasks(inner.resourceProfileManager().defaultResourceProfile())
        if slots >= (num_proc or 1):
            return num_proc or int(slots)
        if time.monotonic() >= deadline:
            raise UsageError(
                f"Training needs {num_proc or 1} task slots at once, but Spark has {slots}. Lower "
                "num_proc, or give Spark more cores."
            )
        time.sleep(0.5)


def distribute(frame: Any, workers: int) -> Any:
    """Partition the rows round-robin, the same each time. The last column marks validation rows."""
    # For each partition, a key that Spark's hash sends there.
    numbers = frame.sparkSession.range(50 * workers, numPartitions=1)
    keys = dict(numbers.select(functions.pmod(functions.hash("id"), workers), "id").collect())
    choices = functions.array(*(functions.lit(keys[n]).cast("long") for n in range(workers)))
    numbered = frame.sortWithinPartitions(frame.columns[-1]).select(
        "*", functions.monotonically_increasing_id().alias("number")
    )
    # The upper bits count the partitions, so that each starts with another worker.
    turn = (functions.col("number") % 2**33 + functions.shiftright("number", 33)) % workers
    spread = numbered.repartition(workers, choices[turn.cast("int")])
    return spread.sortWithinPartitions("number").drop("number")


def train(frame: Any, job: Job, serialized: SerializedModel, workers: int) -> TrainingOutcome:
    """Train, and return the chief's outcome. We retry, as Spark never does a last barrier stage."""
    shipped = frame.sparkSession.sparkContext.broadcast(serialized)
    rows, work = distribute(frame, workers), functools.partial(task.run, job, shipped)
    try:
        for tries_left in reversed(range(_TRIES)):
            try:
                found = rows.mapInArrow(work, "rank long, outcome string", barrier=True).collect()
                break
            except Exception as error:
                said = str(error)
                if failure := decode_failure(said):
                    raise failure from None
                if "failed barrier" not in said.lower():
                    raise
                if not tries_left:
                    cause = re.findall(r"(?m)^RuntimeError: (.*)", said) or [said]
                    raise ClusterError(
                        f"Training failed {_TRIES} times; the executors' logs say more. The same "
                        f"run_id goes on from the last checkpoint. {printable(cause[0], 1000)}"
                    ) from error
    finally:
        shipped.destroy()
    return TrainingOutcome.from_json(min(found).outcome)

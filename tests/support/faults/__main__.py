"""Do harm to kerchive's files and to stock Keras's, and count the outcomes."""

import argparse
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import flavours

# PyTorch alone can go on computing after a fork.
os.environ.update(flavours.environment("torch"))

from faults import damage, fuzzing, graphs, old_models, resumes, sharing, uploading, writing
from faults.harness import REFUSED, RIGHT, SAVERS

# The trials for kerchive, for each stock format, and in the quick run.
FAULTS = {
    writing.kills: (200, 50, 8),
    writing.kills_in_the_background: (150, 0, 8),
    writing.kills_while_pruning: (150, 0, 8),
    writing.no_space: (50, 20, 5),
    writing.failing_calls: (1, 0, 1),
    writing.two_writers: (50, 30, 4),
    sharing.worker_lost: (60, 0, 4),
    uploading.dropped_connections: (20, 0, 2),
    uploading.stopped_server: (10, 0, 1),
    damage.flips: (9000, 400, 200),
    damage.truncations: (1000, 100, 30),
    graphs.generated: (100, 0, 8),
    # The quick parts of these three are among the tests.
    old_models.keras2_graphs: (1000, 0, 0),
    old_models.keras2_layers: (1, 0, 0),
    old_models.keras3_layers: (1, 0, 0),
    resumes.generated_runs: (150, 0, 3),
    fuzzing.manifests: (1000, 0, 60),
    fuzzing.archives: (500, 0, 40),
    fuzzing.old_files: (500, 0, 40),
    # The quick parts of these two are among the tests.
    fuzzing.lambdas: (10_000, 0, 0),
    fuzzing.artifacts: (1000, 0, 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the faults to run; by default, all")
    parser.add_argument("--quick", action="store_true", help="a few trials, and kerchive alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    is_harmed = False
    for fault, (ours, stock, quick) in FAULTS.items():
        counts = (quick, 0, 0) if options.quick else (ours, stock, stock)
        for saver, count in zip(SAVERS, counts, strict=True):
            if count and fault.__name__ in (options.names or [fault.__name__]):
                started = time.monotonic()
                with tempfile.TemporaryDirectory() as folder:
                    outcomes = fault(Path(folder), saver, count)
                shown = ", ".join(
                    f"{number} {outcome}" for outcome, number in outcomes.most_common()
                )
                seconds = time.monotonic() - started
                print(f"{fault.__name__:<24}{saver.name:<13}{seconds:4.0f} s  {shown}", flush=True)
                harmless = {RIGHT, REFUSED, resumes.SAID, resumes.CAUTIOUS}
                is_harmed |= saver.is_ours and not outcomes.keys() <= harmless
    sys.exit(is_harmed)


main()

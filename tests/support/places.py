"""Where the tests find the repository's files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
# One model in each released version of the format, from each flavour.
GOLDEN_MODELS = TESTS / "golden" / "models"
# Files that old releases of TensorFlow wrote.
OLD_FILES = SUPPORT / "legacy" / "written"

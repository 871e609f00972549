"""`python -m kerchive`."""

from kerchive.cli import main

main()

"""Run the command line as `python -m manyheads`."""

import sys

from orchestrator.cli.entry_point import run_program

if __name__ == "__main__":
    sys.exit(run_program())

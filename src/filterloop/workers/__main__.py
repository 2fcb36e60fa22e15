"""Runs one job: python -m filterloop.workers JOB_FILE"""

import sys
from pathlib import Path

from filterloop.workers.main import exit_now, run_job

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    exit_now(run_job(Path(sys.argv[1])))

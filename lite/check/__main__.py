"""How a checked script's ranks start, so that their files are kept apart from the script's first line on."""

import os
import sys

from lite.adapters.main_module import run_as_main
from lite.check.runs import seed_globally

if __name__ == "__main__":
    if os.environ.get("RANK") == "0":  # under `lite run`; the others keep the unequal seeds of a real job
        seed_globally()
    run_as_main(sys.argv[1], sys.argv[2:])

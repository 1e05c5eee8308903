"""The examples' `python`: has the fork server run its arguments."""

import os
import sys

from testing.harness.forking import Fork

module, *arguments = sys.argv[2:] if sys.argv[1] == "-m" else ["run_script", *sys.argv[1:]]
sys.exit(Fork(module, arguments, [0, 1, 2], dict(os.environ)).wait())

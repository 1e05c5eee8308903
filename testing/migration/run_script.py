"""`python SCRIPT ...` as a module, which is what the fork server runs."""

import os
import runpy
import sys

del sys.argv[0]
script = os.path.abspath(sys.argv[0])
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")

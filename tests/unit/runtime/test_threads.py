import subprocess
import sys

CODE = """
import threading, time
from triton_omni.runtime.threads import spawn_copy
spawn_copy("stuck", threading.Event().wait)
spawn_copy("ending", lambda: (time.sleep(0.2), print("ended")))
"""


def test_an_exit_waits_for_a_copy_that_is_ending_and_not_for_one_that_is_stuck():
    assert subprocess.check_output([sys.executable, "-c", CODE], text=True, timeout=60) == "ended\n"

import subprocess
import sys

import pytest

COLLECT_DURING_SHUTDOWN = """
import threading, time, ray
from paceline.search.cluster.connection import connect

def drop_references_in_cycles():
    while held:
        cycle = [held.pop()]
        cycle.append(cycle)
        for _ in range(3000):
            cycle = []
            cycle.append(cycle)
        time.sleep(0.0005)

with connect():
    held = [ray.put(1) for _ in range(3000)]
    threading.Thread(target=drop_references_in_cycles, daemon=True).start()
print("survived")
"""


@pytest.mark.cluster
def test_process_survives_another_thread_making_garbage_while_ray_shuts_down():
    done = subprocess.run([sys.executable, "-c", COLLECT_DURING_SHUTDOWN], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["survived"], done.stderr

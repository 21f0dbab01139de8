import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file sizes")
def test_a_few_cases_of_the_fault_benchmark():
    benchmark = Path(__file__).parents[2] / "benchmarks" / "faults.py"
    done = subprocess.run([sys.executable, benchmark, "--cases", "6", "7", "8", "9"], capture_output=True, text=True)
    assert "4 of 4 runs ended with the unbroken run's weights" in done.stdout, done.stdout + done.stderr

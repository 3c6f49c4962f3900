"""The time of `dyko evaluate` on `nsclc`, against that of `abmil`: `python -m benchmarks.evaluate_speed`.

Each run is a new process with an empty output directory, so it includes imports, reading and the report.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.tables import format_markdown


def time_evaluation(cohort_directory, method, flags):
    """Return the wall, CPU and fitting seconds of one evaluation of `method` on the CPU."""
    with TemporaryDirectory() as output:
        command = [sys.executable, "-c", "from dyko.cli.main import main; main()", "evaluate"]
        command += [cohort_directory / "features", "--labels", cohort_directory / "labels.csv", "-o", output]
        command += ["--methods", method, "--device", "cpu", *flags]
        start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run(command, check=True, capture_output=True)
        return {
            "Wall (s)": time.perf_counter() - start_time,
            "CPU (s)": sum(os.times()[2:4]) - start_cpu_time,
            "In fits (s)": pd.read_csv(Path(output, "results.csv"))["seconds"].sum(),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to dyko evaluate.")
    parser.add_argument("--methods", nargs="+", default=["dyko", "abmil"], help="the last is the reference")
    arguments, flags = parser.parse_known_args()
    directory = Path(os.environ["DYKO_DATA"], "nsclc")
    table = pd.DataFrame(
        {method: time_evaluation(directory, method, flags) for method in arguments.methods}
    ).T
    table["Wall ratio"] = table["Wall (s)"] / table["Wall (s)"].iloc[-1]
    print(format_markdown(table.map("{:.2f}".format), "Method"))


if __name__ == "__main__":
    main()

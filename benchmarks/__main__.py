"""Run benchmark suites: print their tables, and write their JSON."""

import argparse
import json
import platform
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Effort, machine
from benchmarks.workloads import DATA

SUITES = ("field", "unedited", "user_code", "training", "cold", "patches", "pictures", "failures")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{SUITES}; default: all")
    parser.add_argument("--seconds", type=float, default=Effort.seconds, help="of each timing")
    parser.add_argument("--repeats", type=int, default=Effort.repeats)
    parser.add_argument("--scale", type=float, default=Effort.scale, help="of the datasets")
    parser.add_argument(
        "--workloads", nargs="+", choices=Effort.workloads, default=Effort.workloads
    )
    parser.add_argument("--output", type=Path, default=DATA, help="folder for the JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {SUITES}")
    effort = Effort(
        arguments.seconds, arguments.repeats, arguments.scale, tuple(arguments.workloads)
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    setting = {"machine": machine(), "system": platform.system(), **vars(effort)}
    for name in arguments.suites or SUITES:
        suite = import_module(f"benchmarks.{name}")
        results = suite.run(effort)
        print(f"## {name}, on {machine()}\n\n{suite.report(results)}", flush=True)
        document = json.dumps({**setting, "results": results}, indent=1)
        (arguments.output / f"{name}.json").write_text(document)


if __name__ == "__main__":
    main()

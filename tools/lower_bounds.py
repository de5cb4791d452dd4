"""Print every dependency in pyproject.toml, pinned to its lower bound. For `make test-oldest`."""

import sys
from pathlib import Path

import tomllib

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def pins() -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
    requirements = set(project["dependencies"])
    for extra, packages in project["optional-dependencies"].items():
        if extra not in ("all", "numpy1"):  # These bring no package of their own.
            requirements.update(packages)
    if unbounded := sorted(one for one in requirements if ">=" not in one):
        sys.exit(f"{PYPROJECT} has no lower bound for {', '.join(unbounded)}. Add one with >=.")
    return sorted(one.replace(">=", "==") for one in requirements)


if __name__ == "__main__":
    print(*pins(), sep="\n")

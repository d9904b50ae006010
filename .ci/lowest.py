"""Print the oldest version of each dependency that pyproject.toml allows, as requirements for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    if ">=" not in requirement:
        raise SystemExit(f"pyproject.toml gives no lower bound for {requirement}")
    print(requirement.replace(">=", "=="))

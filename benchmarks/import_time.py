"""How long importing `Guard` takes, beside `import langchain.agents`, each in fresh processes."""

import statistics
import subprocess
import sys

TARGET, ROUNDS = 0.3, 7
OURS = "guardrail.guard"  # the package itself imports it only on first use


def seconds(module: str) -> float:
    program = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
    return float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)


def main() -> None:
    _, *rounds = [(seconds(OURS), seconds("langchain.agents")) for _ in range(ROUNDS + 1)]  # warm up
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"import guardrail {ours:.3f} s, import langchain.agents {theirs:.3f} s (medians of {ROUNDS})")
    print(f"ratio {ours / theirs:.2f}, target under {TARGET}")


if __name__ == "__main__":
    main()

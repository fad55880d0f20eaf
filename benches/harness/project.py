"""What the search at a cell's start costs in a large project."""

import subprocess
import time
from pathlib import Path
from statistics import median

from lab import Lab
from rounds import heading, interleaved, row, typical

STARTS = 9


def make_files(top: Path, count: int) -> None:
    """Ten small files to a folder, three folders deep, as installed packages have."""
    for number in range(count):
        folder = top / f"{number // 1000}" / f"{number // 100 % 10}" / f"{number // 10 % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"module-{number}.js").write_text("export default 1;\n" * 20)


def report(lab: Lab, rounds: int) -> None:
    def run(command: list[str], folder: str) -> None:
        subprocess.run(
            command, check=True, stdin=subprocess.DEVNULL, capture_output=True, cwd=folder, env=lab.environment
        )

    def start_milliseconds(folder: str) -> float:
        start = time.perf_counter()
        run([*lab.run_command(), "true"], folder)
        elapsed = time.perf_counter() - start
        time.sleep(0.2)  # The kernel is still taking the last run's watches down.
        return elapsed * 1e3

    Path("empty").mkdir()
    make_files(Path("large-project/node_modules"), 80_000)
    make_files(Path("large-project/src"), 20_000)
    Path("large-project/.env").write_text(f"PORT=3000\nAPI_KEY={lab.key}\n")
    Path("large-project/.gitignore").write_text(".env\nnode_modules\n")
    Path("large-project/.mcp.json").write_text("{}\n")
    for command in ("init", "add -A", "-c user.name=A -c user.email=a@b.test -c gc.auto=0 commit -m A", "gc"):
        run(["git", *command.split()], "large-project")

    large, small = interleaved(
        ["large-project", "empty"], lambda folder: median(start_milliseconds(folder) for _ in range(STARTS)), rounds
    )
    heading("From start to exit", "100,000 files in a repository", "An empty folder", "Added")
    added = [this - that for this, that in zip(large, small, strict=True)]
    row("`true` in a cell", typical(large, "ms"), typical(small, "ms"), typical(added, "ms"))

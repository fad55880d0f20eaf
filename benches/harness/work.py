"""The CPU time of ordinary work in a cell, cellgate's own included, against the same work outside."""

import json
import resource
import shutil
import subprocess
import tarfile
import zipfile
from functools import partial
from pathlib import Path

from lab import Lab
from project import make_files
from rounds import heading, interleaved, ratio, row, typical

PACKAGES, FILES = 200, 40
WORKLOADS = {
    "Untar and delete 50,000 files": "tar -xf files.tar && rm -r files",
    f"`npm ci` of {PACKAGES} packages": "npm ci --offline --no-audit --cache /tmp/npm && rm -r node_modules /tmp/npm",
    f"`pip install` of {PACKAGES} packages": "python3 -m pip install --no-index -t site wheels/* && rm -r site",
    "5,000 short processes": "for n in $(seq 5000); do /bin/true; done",
    "500 MB through standard input": "test $(cat | wc -c) = 500000000",
}


def report(lab: Lab, rounds: int) -> None:
    top = Path("chores")
    make_packages(top)
    make_files(top / "files", 50_000)
    subprocess.run(
        "tar -cf files.tar files && rm -r files && npm install --package-lock-only --offline --no-audit",
        shell=True,
        check=True,
        capture_output=True,
        cwd=top,
        env=lab.environment,
    )

    def milliseconds(script: str, prefix: list[str]) -> float:
        size = 500_000_000 if "wc -c" in script else 0
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with subprocess.Popen(["head", "-c", str(size), "/dev/zero"], stdout=subprocess.PIPE) as feed:
            command = [*prefix, "sh", "-c", script]
            subprocess.run(command, check=True, stdin=feed.stdout, capture_output=True, cwd=top, env=lab.environment)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3

    heading("CPU time", "In a cell", "Outside", "Ratio (range)")
    for title, script in WORKLOADS.items():
        inside, outside = interleaved([lab.run_command(), []], partial(milliseconds, script), rounds)
        row(title, typical(inside, "ms"), typical(outside, "ms"), ratio(inside, outside))


def make_packages(top: Path) -> None:
    """Each as a tarball for npm and as a wheel for pip. They come from files, so that the network plays no part."""
    names = [f"p{number}" for number in range(PACKAGES)]
    for folder in ("package", "tarballs", "wheels"):
        (top / folder).mkdir(parents=True)
    for number in range(FILES):
        (top / f"package/m{number}.js").write_text("export default 1;\n" * 100)
    for name in names:
        (top / "package/package.json").write_text(json.dumps({"name": name, "version": "1.0.0"}))
        with tarfile.open(top / f"tarballs/{name}.tgz", "w:gz") as tarball:
            tarball.add(top / "package", "package")
        with zipfile.ZipFile(top / f"wheels/{name}-1-py3-none-any.whl", "w") as wheel:
            for number in range(FILES):
                wheel.writestr(f"{name}/m{number}.py", "value = 1\n" * 100)
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    shutil.rmtree(top / "package")
    dependencies = {name: f"file:tarballs/{name}.tgz" for name in names}
    (top / "package.json").write_text(json.dumps({"dependencies": dependencies}))

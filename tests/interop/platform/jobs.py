"""200 jobs of 20 tenants, each job with a key of its own, across one upgrade and one SIGKILL."""

import fcntl
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from cellgate import Event
from world import POLICY, Job, client, order, serve, start_origin

JOBS, TENANTS, REQUESTS, AT_ONCE = 200, 20, 4, 10
UPGRADE_AFTER, CRASH_AFTER = 200, 520

seen, process, gateway = start_origin(), serve(), client("admin")
keys = {f"/tenant-{number % TENANTS}/job-{number}": f"sk-{secrets.token_hex(16)}" for number in range(JOBS)}
followed: list[Event] = []
turns, is_up, crashes = threading.Semaphore(AT_ONCE), threading.Event(), 0
is_up.set()


@contextmanager
def no_request_under_way() -> Iterator[None]:
    """A request that a crash cuts is on record, whether or not it arrived, so the counts could then differ.

    Calls to the API and the stream of events are not held back.
    """
    is_up.clear()
    for _ in range(AT_ONCE):
        turns.acquire()
    try:
        yield
    finally:
        turns.release(AT_ONCE)
        is_up.set()


def run(path: str) -> None:
    _, tenant, name = path.split("/")
    labels, key = {"tenant": tenant}, {"key": keys[path]}
    with gateway.cell(name, POLICY, secrets=key, labels=labels, listen="127.0.0.1:0", ttl="1h") as cell:
        job, survived = Job(cell), crashes
        for _ in range(REQUESTS):
            is_up.wait()
            with turns:
                if survived != crashes:
                    job.connection.close()
                    survived = crashes
                assert job.get(path) == 200, path
        job.connection.close()


def follow(events: Iterator[Event]) -> None:
    for event in events:
        followed.append(event)


threading.Thread(target=follow, args=[gateway.events()], daemon=True).start()
with ThreadPoolExecutor(AT_ONCE) as pool:
    jobs = [pool.submit(run, path) for path in keys]

    def after(requests: int) -> None:
        while len(seen) < requests:
            for job in jobs:
                if job.done():
                    job.result()
            time.sleep(0.005)

    after(UPGRADE_AFTER)
    order("upgrade")
    after(CRASH_AFTER)
    with no_request_under_way():
        assert len(seen) < JOBS * REQUESTS, "the jobs ended before the crash"
        process.kill()
        process.wait()
        # The upgraded process ends a moment after the first, and holds the lock until it does.
        with (Path.home() / ".local/state/cellgate/serve.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        process, crashes = serve(), 1
        while any(cell.state == "closed" for cell in gateway.cells()):
            time.sleep(0.05)
    for job in jobs:
        job.result()

assert Counter(seen) == dict.fromkeys(keys.items(), REQUESTS), "a key went astray"
counted = Counter(path.split("/")[1] for path, _ in seen)
assert {row.name: row.requests for row in gateway.usage(by="label:tenant")} == counted
assert gateway.cells() == []

history = list(gateway.events(after=0, follow=False))
while len(followed) < len(history):
    time.sleep(0.05)
assert followed == history and [event.cursor for event in history] == list(range(1, len(history) + 1))
assert Counter(it.record["path"] for it in history if it.record["event"] == "request") == dict.fromkeys(keys, REQUESTS)

process.terminate()
assert process.wait() == 0
# A run that the crash ended has no `stop`, which `verify` reports.
steps = Counter((it.record["cell"], it.record["event"]) for it in history)
whole = [cell for cell, event in steps if event == "start" and steps[cell, "start"] == steps[cell, "stop"]]
assert len(whole) >= JOBS - AT_ONCE
order("log", "verify", *whole)
print(f"{len(keys)} jobs, {len(counted)} tenants, {len(seen)} requests")

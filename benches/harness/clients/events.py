"""events.py URL [KEY]: prints how many microseconds after it was sent each event arrived."""

import sys
import time
from urllib.request import Request, urlopen

headers = {"Authorization": f"Bearer {sys.argv[2]}"} if sys.argv[2:] else {}
with urlopen(Request(sys.argv[1], headers=headers)) as stream:
    delays = [time.monotonic_ns() - int(line.split()[1]) for line in stream if line.startswith(b"data:")]
print(*(delay / 1e3 for delay in delays))

"""events.py URL [KEY]: prints how many microseconds after it was sent each event arrived."""

import sys
import time
from urllib.request import Request, urlopen

url, *keys = sys.argv[1:]
with urlopen(Request(url, headers={"Authorization": f"Bearer {key}" for key in keys})) as stream:
    delays = [time.monotonic_ns() - int(line.split()[1]) for line in stream if line.startswith(b"data:")]
print(*(delay / 1e3 for delay in delays))

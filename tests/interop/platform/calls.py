"""The client's other calls, its Unix socket, and how it fails."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import TestCase

from cellgate import ApiError, Client, Unreachable
from world import POLICY, URL, Job, client, serve, start_origin

fails = TestCase().assertRaisesRegex
with fails(Unreachable, "serve.sock"):
    Client(patience=0).cells()
with fails(ValueError, "in the clear"):
    Client("http://gateway.test:7070", "token")

seen, process, approver, owner = start_origin(), serve(), client("approver"), Client()
assert approver.cells() == []
with fails(Unreachable, "certificate verify failed"):
    Client(URL, "token").cells()
with fails(ApiError, "^forbidden: "):
    approver.put_cell("one", POLICY, listen="127.0.0.1:0")
with fails(ApiError, "^invalid_request: "):
    owner.put_cell("../tokens?", POLICY, listen="127.0.0.1:0")

asking = POLICY + '[[ask]]\nprograms = ["*"]\nhosts = ["api.test"]\nports = [8443]\npaths = ["/held"]\n'
with (
    fails(RuntimeError, "the job failed"),
    owner.cell("one", asking, secrets={"key": "first-key"}, labels={"team": "a&b=c"}, listen="127.0.0.1:0") as cell,
    ThreadPoolExecutor() as pool,
):
    job = Job(cell)
    assert [[it.name for it in approver.cells({"team": team})] for team in ("a&b=c", "a")] == [["one"], []]
    assert job.get("/") == 200
    owner.set_secret("one", "key", "second-key")
    for answer, status in [(approver.approve, 200), (approver.reject, 403)]:
        held = pool.submit(job.get, "/held")
        while not (questions := approver.questions()):
            time.sleep(0.02)
        assert "/held" in questions[0].summary and questions[0].details["cell"] == "one"
        answer(questions[0].id)
        assert held.result() == status
    owner.revoke("one")
    assert (approver.get_cell("one").state, Job(cell).get("/")) == ("revoked", 403)
    raise RuntimeError("the job failed")

with fails(ApiError, "^not_found: "):
    owner.get_cell("one")
owner.delete_cell("one")
assert seen == [("/", "first-key"), ("/held", "second-key")]
assert [(row.name, row.requests) for row in approver.usage(since="1h")] == [("one", 2)]
process.terminate()
assert process.wait() == 0
print("done")

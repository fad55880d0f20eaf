"""What a Python program does with each server. Each function ends by staying connected while the file `held` lasts."""

import os
import sys
import threading
import time
from urllib.parse import urlsplit

PLACEHOLDER = "cellgate-placeholder-db"
CA = os.environ.get("CA")


def hold(text):
    print(text, "holding", sep="\n", flush=True)
    for _ in range(600):
        if not os.path.exists("held"):
            return
        time.sleep(0.05)


def refusal(attempt):
    try:
        attempt()
    except Exception as error:
        return str(error)
    return "accepted"


def in_background_once(is_so, act):
    def wait_and_act():
        for _ in range(600):
            if is_so():
                act()
                return
            time.sleep(0.05)

    thread = threading.Thread(target=wait_and_act)
    thread.start()
    return thread


def postgres():
    import psycopg

    db = psycopg.connect(host="db.test", user="app", password=PLACEHOLDER, sslmode="verify-full", sslrootcert=CA)
    db.autocommit = True
    db.execute("create temp table t (n int, s text)")
    with db.cursor().copy("copy t from stdin") as copy:
        for n in range(20_000):
            copy.write_row((n, "x" * 50))
    with db.cursor().copy("copy t to stdout") as copy:
        print("copied", sum(1 for _ in copy.rows()))
    with db.pipeline():
        sums = [db.execute("select %s::int + 1", [n], prepare=True) for n in range(200)]
    print("pipelined", sum(cursor.fetchone()[0] for cursor in sums))
    other = psycopg.connect(host="db.test", user="app", autocommit=True)
    sleepers = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
    cancelling = in_background_once(lambda: other.execute(sleepers).fetchone(), db.cancel_safe)
    print(refusal(lambda: db.execute("select pg_sleep(30)")))
    cancelling.join()
    db.execute("listen news")
    db.execute("select pg_notify('news', value) from kept")
    print("heard", next(db.notifies(timeout=5)).payload)
    hold(db.execute("select 'from-the-' || 'server'").fetchone()[0])


def mysql():
    import pymysql

    db = pymysql.connect(
        host="db.test", user="app", password=PLACEHOLDER, database="app", ssl_ca=CA, local_infile=True, autocommit=True
    )
    cursor = db.cursor()
    # Over 256 packets, so their numbers start again, each beginning as COM_CHANGE_USER does.
    with open("rows", "w") as rows:
        rows.write(("\x11" * 1023 + "\n") * 5000)
    cursor.execute("create temporary table t (s text)")
    print("loaded", cursor.execute("load data local infile 'rows' into table t"))
    cursor.execute("select repeat('x', 17000000), value from kept")
    large, kept = cursor.fetchone()
    print("read", len(large), kept)
    other = pymysql.connect(host="db.test", user="app", database="app")
    sleepers = "select 1 from information_schema.processlist where state = 'User sleep'"
    cancelling = in_background_once(
        lambda: other.cursor().execute(sleepers), lambda: other.query(f"kill query {db.thread_id()}")
    )
    began = time.monotonic()
    refusal(lambda: cursor.execute("select sleep(30)"))
    print("cancelled", time.monotonic() - began < 20)
    cancelling.join()
    cursor.execute("select concat('from-the-', 'server')")
    text = cursor.fetchone()[0]
    second = pymysql.connect(host="db.test", user="app", database="app")
    second._execute_command(pymysql.constants.COMMAND.COM_CHANGE_USER, b"root\0\0\0")
    print(refusal(second._read_ok_packet))
    print(refusal(lambda: other.select_db("other")))
    hold(text)


def redis():
    import redis

    for protocol in (2, 3):
        settings = dict(host="db.test", username="app", password=PLACEHOLDER, db=2, decode_responses=True)
        db = redis.Redis(**settings, protocol=protocol, ssl=protocol == 3, ssl_ca_certs=CA)
        pipeline = db.pipeline().delete("n").set("large", "x" * 3_000_000)
        for _ in range(2000):
            pipeline.incr("n")
        print("pipelined", pipeline.execute()[-1], len(db.get("large")))
        news = db.pubsub()
        news.subscribe("news")
        news.get_message(timeout=5)
        db.eval("return redis.call('publish', 'news', redis.call('get', 'kept'))", 0)
        print("heard", news.get_message(timeout=5)["data"])
    hold(db.eval("return 'from-the-' .. 'server'", 0))


def kubernetes():
    from kubernetes import client, config

    config.load_kube_config("config")
    client.Configuration._default.ssl_ca_cert = CA
    review = client.AuthenticationV1Api().create_self_subject_review(client.V1SelfSubjectReview())
    print(review.status.user_info.username)
    hold(client.CoreV1Api().read_namespaced_config_map("note", "default").data["text"])


def from_dotenv():
    """As a project's own code would, with nothing but its `.env`."""
    import dotenv

    text = dotenv.dotenv_values(".env")["DATABASE_URL"]
    url = urlsplit(text)
    print(text)
    if url.scheme == "postgresql":
        import psycopg

        print(psycopg.connect(text).execute("select current_user").fetchone()[0])
    elif url.scheme == "mysql":
        import pymysql

        db = pymysql.connect(host=url.hostname, user=url.username, password=url.password, database=url.path[1:])
        cursor = db.cursor()
        cursor.execute("select substring_index(current_user(), '@', 1)")
        print(cursor.fetchone()[0])
    else:
        import redis

        print(redis.from_url(text, decode_responses=True).acl_whoami())


globals()[sys.argv[1]]()

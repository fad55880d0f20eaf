# shellcheck shell=bash
from_debian mariadb-client-core mariadb-server-core openssl postgresql redis-server
# The API server and kubectl come from containers.sh.
from_conda mysql mysql-server=9 mysql-client=9
from_pypi drivers cryptography kubernetes 'psycopg[binary]' pymysql python-dotenv redis

# shellcheck shell=bash
from_debian mariadb-client-core mariadb-server-core openssl postgresql redis-server
from_conda mysql mysql-server=9 mysql-client=9
from_pypi drivers cryptography 'psycopg[binary]' pymysql python-dotenv redis

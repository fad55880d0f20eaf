# shellcheck shell=bash
from_debian git iproute2 openssh-client openssh-server openssh-sftp-server python3-paramiko rsync

# shellcheck shell=bash
from_debian bubblewrap chromium git libcap2-bin openssh-client python3 tmux util-linux

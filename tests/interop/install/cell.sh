# shellcheck shell=bash
from_debian bubblewrap chromium curl gcc git git-lfs libc6-dev libcap2-bin openssh-client python3 tmux util-linux
from_conda version-managers mise

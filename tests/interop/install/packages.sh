# shellcheck shell=bash
# shellcheck source=packaging/tools.sh
source packaging/tools.sh
from_debian pipx
from_conda oldest-glibc --no-deps libgcc sysroot_linux-64=2.34

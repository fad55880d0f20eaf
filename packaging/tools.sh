# shellcheck shell=bash
# What packaging/build needs.
# shellcheck source=tests/interop/tools.sh
source tests/interop/tools.sh

from_debian binutils jq rpm
from_pypi packaging wheel

# shellcheck shell=bash
from_pypi platform build hatchling schemathesis==4.32.5
from_conda compose docker-compose

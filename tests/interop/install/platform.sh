# shellcheck shell=bash
from_pypi platform build hatchling schemathesis
from_conda compose docker-compose

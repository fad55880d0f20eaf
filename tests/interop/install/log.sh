# shellcheck shell=bash
from_debian chromium fonts-dejavu-core iptables prometheus strace
from_pypi log jsonschema ocsf-json-schema==1.2.0 opentelemetry-proto playwright

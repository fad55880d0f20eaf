# shellcheck shell=bash
from_debian git git-lfs
# Without their dependencies, whose git and perl would hide the system's.
from_conda forge --no-deps gitea gh
from_pypi mcp-python mcp
from_npm mcp-node @modelcontextprotocol/sdk @modelcontextprotocol/client

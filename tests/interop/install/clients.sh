# shellcheck shell=bash
from_debian curl wget

# shellcheck shell=bash
from_debian iproute2 tmux
from_npm more-agents @google/gemini-cli opencode-ai

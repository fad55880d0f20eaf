# shellcheck shell=bash
from_debian apache2-utils chromium curl default-jdk-headless fcgiwrap git gnutls-bin \
    nginx-light openssh-client openssh-server openssl postgresql squid-openssl wget
from_conda clients deno go-nocgo nodejs=22
# Its name sorts before any other virtual environment, so that `python3` on the PATH is this one.
from_pypi clients-python anthropic boto3 grpcio h2 httpx openai requests uv websockets
from_npm agents @anthropic-ai/claude-code @openai/codex bun

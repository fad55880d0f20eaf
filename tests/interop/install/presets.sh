# shellcheck shell=bash
from_pypi models google-genai huggingface_hub
from_npm package-managers pnpm yarn@1

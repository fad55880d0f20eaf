apiVersion: v2
name: cellgate
description: An egress proxy that confines an AI agent's network and adds its API keys on the way out
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"

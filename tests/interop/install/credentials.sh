# shellcheck shell=bash
from_debian git git-lfs
from_conda stores vault=2.0.1 seaweedfs=4.18 minio-client
from_pypi moto 'moto[server]==5.2.7' boto3==1.45.8
from_npm oidc oidc-provider@9.16.1

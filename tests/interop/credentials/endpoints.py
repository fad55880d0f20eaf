"""Prints where boto3 finds Secrets Manager: the region, FIPS, dual stack and the host."""

import boto3
from botocore.config import Config


class Found(Exception):
    pass


def stop(request, **_):
    raise Found(request.url.split("/")[2])


OPEN = ["eu-west-1", "us-gov-west-1", "cn-north-1"]
OTHERS = ["eusc-de-east-1", "us-iso-east-1", "us-isob-east-1", "eu-isoe-west-1", "us-isof-south-1"]
rows = [(region, False, False) for region in OPEN + OTHERS] + [(region, False, True) for region in OPEN]
for region, fips, dual_stack in [*rows, ("us-east-1", True, False), ("us-gov-east-1", True, True)]:
    config = Config(region_name=region, use_fips_endpoint=fips, use_dualstack_endpoint=dual_stack)
    client = boto3.client("secretsmanager", aws_access_key_id="a", aws_secret_access_key="b", config=config)
    client.meta.events.register("before-sign", stop)
    try:
        client.get_secret_value(SecretId="api")
    except Found as host:
        print(region, fips, dual_stack, host)

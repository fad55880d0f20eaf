"""Fills moto: `make-user` prints new keys, and `make-secrets` needs them."""

import json
import sys

import boto3

PLACE = {"endpoint_url": "http://aws.test:5000", "region_name": "eu-west-1"}

if sys.argv[1] == "make-user":
    iam = boto3.client("iam", aws_access_key_id="none", aws_secret_access_key="none", **PLACE)
    statement = {"Effect": "Allow", "Action": ["secretsmanager:*", "iam:*", "sts:*"], "Resource": "*"}
    document = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    iam.create_user(UserName="owner")
    iam.put_user_policy(UserName="owner", PolicyName="secrets", PolicyDocument=document)
    key = iam.create_access_key(UserName="owner")["AccessKey"]
    print(key["AccessKeyId"], key["SecretAccessKey"])
else:
    secrets = boto3.client("secretsmanager", **PLACE)
    secrets.create_secret(Name="agents/plain", SecretString="the-whole-value")
    secrets.create_secret(Name="agents/json", SecretString=json.dumps({"api": "one-field"}))

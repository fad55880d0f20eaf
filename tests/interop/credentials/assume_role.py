"""Makes a role, assumes it, and prints who moto then takes the caller for."""

import json

import boto3

PLACE = {"endpoint_url": "http://aws.test:5000", "region_name": "eu-west-1"}


def policy(**statement):
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})


iam = boto3.client("iam", **PLACE)
trust = policy(Principal={"AWS": "*"}, Action="sts:AssumeRole")
arn = iam.create_role(RoleName="agent", AssumeRolePolicyDocument=trust)["Role"]["Arn"]
iam.put_role_policy(RoleName="agent", PolicyName="own", PolicyDocument=policy(Action="sts:*", Resource="*"))

keys = boto3.client("sts", **PLACE).assume_role(RoleArn=arn, RoleSessionName="task")["Credentials"]
given = [keys[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")]
assert all(value.startswith("cellgate-placeholder-aws") for value in given), keys
print(boto3.Session(*given).client("sts", **PLACE).get_caller_identity()["Arn"])

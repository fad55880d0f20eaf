"""Puts objects in S3 in each way that boto3 can, reads them back, and prints the payload kinds it used."""

import io
import os
import sys
import urllib.request

import boto3
from botocore.config import Config

endpoint = sys.argv[1]
bucket = f"over-{endpoint.split(':')[0]}"
kinds = set()


def note_kind(request, **_):
    declared = request.headers["X-Amz-Content-SHA256"].decode()
    kinds.add(declared if declared.isupper() else "hash")


def client(**options):
    config = Config(signature_version="s3v4", retries={"total_max_attempts": 1}, **options)
    made = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", config=config)
    made.meta.events.register("before-send", note_kind)
    return made


def read(key):
    return s3.get_object(Bucket=bucket, Key=key)["Body"].read()


assert os.environ["AWS_SECRET_ACCESS_KEY"] == "cellgate-placeholder-aws"
s3 = client()
s3.create_bucket(Bucket=bucket)
content = os.urandom(300_000)

awkward = "a folder/é+%25=&~$.txt"
s3.put_object(Bucket=bucket, Key=awkward, Body=content, Metadata={"note": "two  spaces"})
assert read(awkward) == content
assert [item["Key"] for item in s3.list_objects_v2(Bucket=bucket, Prefix="a folder/é+")["Contents"]] == [awkward]

unsigned = client(request_checksum_calculation="when_required", s3={"payload_signing_enabled": False})
unsigned.put_object(Bucket=bucket, Key="no-checksum", Body=content)
url = s3.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "no-checksum"})
assert urllib.request.urlopen(url).read() == content

large = content * 30
s3.upload_fileobj(io.BytesIO(large), bucket, "in-parts")
assert read("in-parts") == large

print(*sorted(kinds))

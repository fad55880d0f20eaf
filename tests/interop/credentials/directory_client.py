"""Uses a directory bucket, and prints the keys of a session as the cell gets them."""

from urllib.request import urlopen

import boto3
from botocore.config import Config

config = Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 1})
s3 = boto3.client("s3", region_name="us-west-2", config=config)
bucket = "b--usw2-az1--x-s3"

s3.put_object(Bucket=bucket, Key="a", Body=b"content")
assert s3.get_object(Bucket=bucket, Key="a")["Body"].read() == b"content"
assert urlopen(s3.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a"})).read() == b"content"

s3.meta.events.register("before-send", lambda request, **_: request.headers.update({"accept-encoding": "gzip"}))
print(s3.create_session(Bucket=bucket)["Credentials"])

"""Uploads and downloads by URLs that boto3 presigns as it sees fit, and prints each signature's version."""

import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import boto3
from botocore.config import Config

ENDPOINT = "http://aws.test:8333"
owner = boto3.client("s3", endpoint_url=ENDPOINT, region_name="us-east-1")
owner.create_bucket(Bucket="bucket")
versions = []

for number, (region, options) in enumerate(
    [
        ("us-east-1", {"endpoint_url": ENDPOINT}),
        # SeaweedFS checks version 2 unlike S3 if there are escapes or a bucket in the host, so this has neither.
        ("us-east-1", {"config": Config(s3={"addressing_style": "path"})}),
        ("eu-central-1", {"config": Config(s3={"addressing_style": "virtual"})}),
    ]
):
    s3 = boto3.client("s3", region_name=region, **options)
    place = {"Bucket": "bucket", "Key": "plain.txt" if number == 1 else f"a folder/é+{number}.txt"}

    def url(operation, s3=s3, place=place, seconds=3600, **more):
        signed = s3.generate_presigned_url(operation, place | more, seconds)
        return signed.replace("https://", "http://").replace(".amazonaws.com/", ".amazonaws.com:8333/")

    put = url("put_object", ContentType="text/plain", Metadata={"note": "kept"})
    is_version_2 = "AWSAccessKeyId=" in put
    headers = {"content-type": "text/plain"} | ({} if is_version_2 else {"x-amz-meta-note": "kept"})
    try:
        urlopen(Request(put, b"content", headers, method="PUT"))
    except HTTPError as refusal:
        raise AssertionError(put, refusal.read()) from refusal
    disposition = "attachment" if number == 1 else 'attachment; filename="a b"'
    got = urlopen(url("get_object", ResponseContentDisposition=disposition))
    assert (got.read(), got.headers["content-disposition"]) == (b"content", disposition)
    assert [*owner.head_object(**place)["Metadata"].values()] == ["kept"]
    versions.append(2 if is_version_2 else 4)

short = [owner.generate_presigned_url("get_object", place, 1), url("get_object", seconds=1)]
time.sleep(3)
for expired in short:
    try:
        urlopen(expired)
    except HTTPError as refusal:
        assert refusal.code in (400, 403), refusal
    else:
        raise AssertionError(expired)

print(*versions)

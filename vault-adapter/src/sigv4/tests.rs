//! The examples that AWS publishes, with their published signatures, and some that botocore signed.

use bytes::Bytes;
use cellgate_policy_lang::AwsSigning;
use http::Request;
use http::request::Parts;
use http_body_util::{BodyExt, Full};

use super::chunks::ChunkError;
use super::{AwsKeys, ChunkSigner, Resigning, Scope, Signer, TokenHeader, sha256_hex};
use crate::error::Problem;

struct Example {
    key: &'static str,
    time: &'static str,
    service: &'static str,
}

/// From the Amazon S3 API reference.
const S3: Example =
    Example { key: "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", time: "2013-05-24T00:00:00Z", service: "s3" };

/// From the Signature Version 4 test suite.
const SUITE: Example = Example {
    key: "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY",
    time: "2015-08-30T12:36:00Z",
    service: "service",
};

impl Example {
    /// Signs again what a client signed with a placeholder. Returns the new signature and body.
    async fn resign(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<(String, Bytes), Problem> {
        let mut head = self.as_the_client_sends(line, headers);
        let keys =
            AwsKeys { access_key_id: "AKID".into(), secret_access_key: self.key.into(), session_token: None };
        let resigning =
            Resigning::begin(&mut head, &AwsSigning::default(), self.time.parse().unwrap())?.unwrap();
        let (body, now) = (Full::from(body.to_owned()), || self.time.parse().unwrap());
        let body = resigning.finish(&mut head, body, &keys, async |_| Some(()), now).await?;
        let (_, signature) =
            head.headers["authorization"].to_str().unwrap().split_once("Signature=").unwrap();
        Ok((signature.into(), body.collect().await.unwrap().to_bytes()))
    }

    fn as_the_client_sends(&self, line: &str, headers: &[(&str, &str)]) -> Parts {
        let (method, target) = line.split_once(' ').unwrap();
        let names: Vec<_> = headers.iter().map(|(name, _)| *name).collect();
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential=fake/20000101/us-east-1/{}/aws4_request, SignedHeaders={}, Signature=0",
            self.service,
            names.join(";")
        );
        let builder = Request::builder().method(method).uri(target).header("authorization", authorization);
        let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
        builder.header("user-agent", "not signed").body(()).unwrap().into_parts().0
    }
}

/// The 65 KiB of `a` that both chunked examples upload.
fn chunked([first, second, last]: [&str; 3], trailers: &str) -> String {
    let (large, small) = ("a".repeat(0x10000), "a".repeat(0x400));
    format!(
        "10000;chunk-signature={first}\r\n{large}\r\n400;chunk-signature={second}\r\n{small}\r\n\
         0;chunk-signature={last}\r\n{trailers}\r\n"
    )
}

fn chunk_signer() -> ChunkSigner {
    let scope = Scope { region: "us-east-1".into(), service: "s3".into() };
    ChunkSigner::new(Signer::new(S3.key, &scope, S3.time.parse().unwrap()))
}

#[tokio::test]
async fn the_test_suite_gives_its_published_signatures() {
    let vanilla = "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31";
    let form = [("content-type", "application/x-www-form-urlencoded")];
    let repeated = [("my-header1", "value2"), ("my-header1", "value2"), ("my-header1", "value1")];
    let spaced = [("my-header1", " value1"), ("my-header2", "\"a   b   c\"")];

    for (line, headers, body, published) in [
        ("GET /", &[][..], "", vanilla),
        ("GET /example1/example2/../..", &[], "", vanilla),
        ("GET //example//", &[], "", "9a624bd73a37c9a373b5312afbebe7a714a789de108f0bdfe846570885f57e84"),
        (
            "GET /?Param2=value2&Param1=value1",
            &[],
            "",
            "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
        ),
        ("GET /", &repeated, "", "c9d5ea9f3f72853aea855b47ea873832890dbdd183b4468f858259531a5138ea"),
        ("GET /", &spaced, "", "acc3ed3afb60bb290fc8d2dd0098b9911fcaa05412b367055dee359757a9c736"),
        (
            "POST /",
            &form,
            "Param1=value1",
            "ff11897932ad3f4e8b18135d722051e5ac45fc38421b1da7b9d196a0fe09473a",
        ),
    ] {
        let headers = [&[("host", "example.amazonaws.com")], headers].concat();

        assert_eq!(
            SUITE.resign(line, &headers, body).await.unwrap(),
            (published.into(), body.into()),
            "{line}"
        );
    }
}

#[tokio::test]
async fn the_s3_examples_give_their_published_signatures() {
    let put = [("date", "Fri, 24 May 2013 00:00:00 GMT"), ("x-amz-storage-class", "REDUCED_REDUNDANCY")];

    for (line, headers, body, published) in [
        (
            "GET /test.txt",
            &[("range", "bytes=0-9")][..],
            "",
            "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
        ),
        (
            "PUT /test$file.text",
            &put,
            "Welcome to Amazon S3.",
            "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd",
        ),
        ("GET /?lifecycle", &[], "", "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"),
        (
            "GET /?max-keys=2&prefix=J",
            &[],
            "",
            "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7",
        ),
    ] {
        let hash = sha256_hex(body.as_bytes());
        let common = [("host", "examplebucket.s3.amazonaws.com"), ("x-amz-content-sha256", &hash)];

        assert_eq!(S3.resign(line, &[&common, headers].concat(), body).await.unwrap().0, published, "{line}");
    }
}

#[tokio::test]
async fn the_chunked_examples_give_their_published_signatures() {
    let blank = "0".repeat(64);
    let trailers =
        |signature| format!("x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:{signature}\r\n");

    for (headers, sent_trailers, seed, chunks, signed_trailers) in [
        (
            [("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"), ("content-length", "66824")],
            String::new(),
            "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
            [
                "ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
                "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
                "b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
            ],
            String::new(),
        ),
        (
            [
                ("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"),
                ("x-amz-trailer", "x-amz-checksum-crc32c"),
            ],
            trailers(blank.as_str()),
            "106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e",
            [
                "b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
                "1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
                "2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
            ],
            trailers("d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435"),
        ),
    ] {
        let common = [
            ("host", "s3.amazonaws.com"),
            ("content-encoding", "aws-chunked"),
            ("x-amz-decoded-content-length", "66560"),
            ("x-amz-storage-class", "REDUCED_REDUNDANCY"),
        ];
        let (headers, body) = ([&common[..], &headers].concat(), chunked([&blank; 3], &sent_trailers));
        let (signature, body) =
            S3.resign("PUT /examplebucket/chunkObject.txt", &headers, &body).await.unwrap();

        assert_eq!(signature, seed);
        assert!(body == chunked(chunks, &signed_trailers), "the chunks under {seed}");
    }
}

#[test]
fn chunks_are_signed_alike_however_they_arrive() {
    let blank = "0".repeat(64);
    let body = chunked(
        [&blank; 3],
        &format!("x-amz-checksum-crc32:AAAAAA==\n\r\nx-amz-trailer-signature:{blank}\r\n"),
    );
    let whole = chunk_signer().push(body.as_bytes()).unwrap();
    assert_eq!(whole.len(), body.len());

    for size in [7, 87, 4096] {
        let mut signer = chunk_signer();
        let pieces: Vec<u8> =
            body.as_bytes().chunks(size).flat_map(|piece| signer.push(piece).unwrap()).collect();

        assert!(pieces == whole && signer.finish().is_ok(), "in pieces of {size}");
    }
}

#[test]
fn a_broken_chunked_body_is_an_error() {
    let signature = format!(";chunk-signature={}\r\n", "0".repeat(64));

    for (body, expected) in [
        ("3\r\nabc\r\n".to_owned(), ChunkError::Malformed),
        ("3;chunk-signature=00\r\nabc\r\n".to_owned(), ChunkError::Malformed),
        ("x".repeat(2000), ChunkError::Malformed),
        (format!("3{signature}abcde"), ChunkError::Malformed),
        (format!("0{signature}{}", "name:value\r\n".repeat(1000)), ChunkError::Malformed),
        (format!("ffffffffffffffff{signature}"), ChunkError::TooLarge),
        (format!("3{signature}abc\r\n"), ChunkError::Truncated),
    ] {
        let mut signer = chunk_signer();

        assert_eq!(signer.push(body.as_bytes()).and_then(|_| signer.finish()), Err(expected));
    }
}

#[tokio::test]
async fn what_cannot_be_signed_is_refused() {
    let events = [("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-EVENTS")];
    let huge = "a".repeat((32 << 20) + 1);

    assert!(matches!(SUITE.resign("POST /", &events, "").await, Err(Problem::UnknownPayload)));
    assert!(matches!(SUITE.resign("POST /", &[], &huge).await, Err(Problem::UnsignableBody(_))));
}

/// The signatures are those of botocore's `HmacV1Auth`, for the same keys and time.
#[tokio::test]
async fn at_the_global_endpoint_version_2_is_signed_as_botocore_signs_it() {
    let upload = Request::put(
        "/a%20folder/%C3%A9.txt?uploadId=u&partNumber=2&x-id=1&AWSAccessKeyId=a&x-amz-meta-note=kept&Signature=0",
    );
    let upload = upload.header("host", "bucket.s3.amazonaws.com").header("content-type", "text/plain");
    let download = Request::get("/bucket/o?response-content-type=a%2Fb&acl");
    let download = download.header("host", "s3.amazonaws.com:443").header("authorization", "AWS a:0");

    for (request, token, expected) in [
        (upload, Some("the-token"), "AWS AKID:SwLs3TnS5Dut3cN/S29aevdLRVE="),
        (download, None, "AWS AKID:AdMlSe9mayrsXngkBQKL3NaWS2M="),
    ] {
        let (mut head, body) = request.body(Full::<Bytes>::default()).unwrap().into_parts();
        let session_token = token.map(|token| (TokenHeader::Security, token.into()));
        let keys = AwsKeys { access_key_id: "AKID".into(), secret_access_key: S3.key.into(), session_token };
        let now = || S3.time.parse().unwrap();
        let resigning = Resigning::begin(&mut head, &AwsSigning::default(), now()).unwrap().unwrap();
        resigning.finish(&mut head, body, &keys, async |_| Some(()), now).await.unwrap();

        assert_eq!(head.headers["authorization"], expected);
    }
}

"""A directory bucket on port 8443. botocore's signer checks each request, and objects need a session."""

import gzip
import re
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

certificate, key, owner_id, owner_key = sys.argv[1:]
sessions = {}
objects = {}


class Bucket(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def is_signed_by(self, keys):
        key_id, names, signature = re.search(
            r"Credential=(\w+)/\d+/us-west-2/s3express/.*SignedHeaders=(.*), Signature=(.*)",
            self.headers["authorization"],
        ).groups()
        headers = {name: self.headers[name] for name in names.split(";")}
        request = AWSRequest(self.command, f"https://{self.headers['host']}{self.path}", headers)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(key_id, keys.get(key_id, "")), "s3express", "us-west-2")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return key_id in keys and signer.signature(text, request) == signature

    def has_session(self):
        session = sessions.get(self.headers["x-amz-s3session-token"], {})
        return self.is_signed_by(session) and "x-amz-security-token" not in self.headers

    def answer(self, status, body=b"", **headers):
        self.send_response_only(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path != "/?session":
            return self.answer(200, objects[self.path]) if self.has_session() else self.answer(403)
        if not self.is_signed_by({owner_id: owner_key}):
            return self.answer(403)
        token, key_id, secret = (f"{name}{len(sessions)}" for name in ("real/session+token", "ASIAREAL", "real-key"))
        sessions[token] = {key_id: secret}
        body = (
            f"<CreateSessionResult><Credentials><SessionToken>{token}</SessionToken>"
            f"<SecretAccessKey>{secret}</SecretAccessKey><AccessKeyId>{key_id}</AccessKeyId>"
            "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
        ).encode()
        if "gzip" in self.headers.get("accept-encoding", ""):
            return self.answer(200, gzip.compress(body), content_encoding="gzip")
        return self.answer(200, body)

    def do_PUT(self):
        objects[self.path] = self.rfile.read(int(self.headers["content-length"]))
        self.answer(200 if self.has_session() else 403)


server = ThreadingHTTPServer(("127.0.0.1", 8443), Bucket)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(certificate, key)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()

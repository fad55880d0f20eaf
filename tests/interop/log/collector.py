"""A collector that reads each request with OpenTelemetry's own messages, and keeps the records as JSON.
It claims to have dropped each denial."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse


class Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        is_json = self.headers["content-type"] == "application/json"
        if is_json:
            request = json_format.Parse(body, ExportLogsServiceRequest())
        else:
            request = ExportLogsServiceRequest.FromString(body)
        (logs,) = request.resource_logs
        with open("collected.jsonl", "a") as collected:
            for record in logs.scope_logs[0].log_records:
                pairs = (*logs.resource.attributes, *record.attributes)
                fields = {pair.key: json_format.MessageToDict(pair.value) for pair in pairs}
                print(json.dumps(json_format.MessageToDict(record) | fields), file=collected)
        response = ExportLogsServiceResponse()
        response.partial_success.rejected_log_records = int(b"port_not_allowed" in body)
        if response.partial_success.rejected_log_records:
            response.partial_success.error_message = "no \x1b[31mdenials"
        reply = json_format.MessageToJson(response).encode() if is_json else response.SerializeToString()
        self.send_response_only(200)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


HTTPServer(("127.0.0.1", 4318), Collector).serve_forever()

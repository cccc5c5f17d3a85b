"""Receives OTLP over gRPC and HTTP with OpenTelemetry's own stubs, until standard input ends.

Prints the two endpoints, and at the end each span as a line of JSON.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

received: list[ExportTraceServiceRequest] = []


class OverGrpc(service.TraceServiceServicer):
    def Export(self, request: ExportTraceServiceRequest, _: object) -> ExportTraceServiceResponse:
        received.append(request)
        return ExportTraceServiceResponse()


class OverHttp(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        body = self.rfile.read(int(self.headers["content-length"]))
        received.append(ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


def main() -> None:
    over_grpc = grpc.server(ThreadPoolExecutor())
    service.add_TraceServiceServicer_to_server(OverGrpc(), over_grpc)  # type: ignore[no-untyped-call]
    over_http = ThreadingHTTPServer(("127.0.0.1", 0), OverHttp)
    ports = [over_grpc.add_insecure_port("127.0.0.1:0"), over_http.server_port]
    over_grpc.start()
    Thread(target=over_http.serve_forever, daemon=True).start()
    for port in ports:
        print(f"http://127.0.0.1:{port}", flush=True)
    sys.stdin.read()
    over_grpc.stop(grace=None)

    for source in (source for request in received for source in request.resource_spans):
        resource = {item.key: item.value.string_value for item in source.resource.attributes}
        for span in (span for scope in source.scope_spans for span in scope.spans):
            line = {
                "node": resource["service.instance.id"],
                "name": span.name,
                "trace": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parent": span.parent_span_id.hex(),
                "whole": str(span),
            }
            print(json.dumps(line))


if __name__ == "__main__":
    main()

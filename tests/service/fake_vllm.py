"""Stands in for `vllm serve NAME ... --uds PATH`. The prompt names how the reply goes."""

import json
import os
import socketserver
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

NAME = sys.argv[2]


def chunk(text, finish_reason=None):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


ENDINGS = {
    "finish": [chunk("", "stop"), "[DONE]"],
    "close": [],
    "done": ["[DONE]"],
    "abort": [chunk("", "abort"), "[DONE]"],
    "error": [{"error": {"message": "out of memory", "code": 500}}, "[DONE]"],
    "garbage": ['{"choices": ['],
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        seen = {
            "arguments": sys.argv[1:],
            "environment": dict(os.environ),
            "headers": dict(self.headers),
            "generation_config": json.loads(Path(NAME, "generation_config.json").read_text()),
        }
        self.send("application/json", json.dumps({"data": [{"id": NAME, "max_model_len": 131_072}], "seen": seen}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not request.get("stream"):
            reply = chunk(request["model"], "abort" if request["prompt"] == "abort" else "stop")
            self.send("application/json", json.dumps(reply))
            return
        events = [chunk("Part"), *ENDINGS[request["prompt"]]]
        lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
        self.send("text/event-stream", "".join(f"data: {line}\n\n" for line in lines))


socketserver.ThreadingUnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Handler).serve_forever()

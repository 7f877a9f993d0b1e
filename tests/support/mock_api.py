"""A stand-in for the Messages API on loopback, scripted by the last user message."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # An interrupted client hangs up.


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        users = [each["content"] for each in request["messages"] if each["role"] == "user"]
        last = users[-1][-1] if isinstance(users[-1], list) else {"text": users[-1]}
        words = last.get("text", "").split()
        # Claude goes on by itself after an answer that was cut short.
        stop = re.search(r"always stop with (\w+)", json.dumps(users))
        match words:
            case _ if stop:
                self._stream(["half"], stop_reason=stop[1])
            case _ if words == ["loop"] or "looping" in str(last.get("content")):
                self._stream([], tool_input={"command": "echo looping"})
            case _ if last.get("type") == "tool_result":
                self._stream(["tool ", "failed" if last.get("is_error") else "worked"])
            case ["refuse", status]:
                self._refuse(int(status))
            case ["touch", path]:
                self._stream([], tool_input={"command": f"touch {path}"})
            case ["run", *command]:
                self._stream([], tool_input={"command": " ".join(command)})
            case ["hang"]:
                self._stream(["thinking "], hang=True)
            case ["recall", word]:
                self._stream(["yes" if word in json.dumps(users[:-1]) else "no"])
            case _:
                self._stream(["you said ", " ".join(words)])

    def _refuse(self, status):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("x-should-retry", "false")
        self.end_headers()
        error = {"type": "error", "error": {"type": "rate_limit_error", "message": "slow down"}}
        self.wfile.write(json.dumps(error).encode())

    def _stream(self, texts, tool_input=None, hang=False, stop_reason="end_turn"):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        number, usage = len(self.server.requests), {"input_tokens": 100, "output_tokens": 10}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
        model = self.server.requests[-1]["model"]
        self._event("message_start", message=message | {"model": model, "usage": usage})
        block, deltas = {"type": "text", "text": ""}, [("text_delta", "text", t) for t in texts]
        if tool_input:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {}}
            deltas = [("input_json_delta", "partial_json", json.dumps(tool_input))]
        self._event("content_block_start", index=0, content_block=block)
        for kind, field, text in deltas:
            self._event("content_block_delta", index=0, delta={"type": kind, field: text})
        if hang:
            self.rfile.read(1)
        self._event("content_block_stop", index=0)
        stop = {"stop_reason": "tool_use" if tool_input else stop_reason}
        self._event("message_delta", delta=stop, usage=usage)
        self._event("message_stop")

    def _event(self, kind, **fields):
        self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode())

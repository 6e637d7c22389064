"""Answers `POST /generate` and `GET /health`, or with an argument, that one prompt."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoModelForCausalLM, AutoTokenizer

LARGEST_REQUEST = 16 << 10
TOKENIZER = AutoTokenizer.from_pretrained(os.environ["MODEL"])
MODEL = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype="float32")
# One prompt at a time, while health checks are still answered.
TURN = threading.Lock()


def generate(prompt: str) -> str:
    chat = [{"role": "user", "content": prompt}]
    with TURN:
        inputs = TOKENIZER.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        (tokens,) = MODEL.generate(**inputs, max_new_tokens=128, do_sample=False)
        new = tokens[inputs["input_ids"].shape[1] :]
        return str(TOKENIZER.decode(new, skip_special_tokens=True))


class Handler(BaseHTTPRequestHandler):
    def reply(self, code: int, **fields: str) -> None:
        body = json.dumps(fields).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        if self.path != "/health":
            return self.reply(404, error="there are /health and POST /generate")
        self.reply(200, status="ok")

    def do_POST(self) -> None:
        if self.path != "/generate":
            return self.reply(404, error="there are /health and POST /generate")
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= LARGEST_REQUEST:
                return self.reply(413, error=f"send at most {LARGEST_REQUEST} bytes")
            prompt = str(json.loads(self.rfile.read(length))["prompt"])
        except (KeyError, TypeError, ValueError):
            return self.reply(400, error='send {"prompt": "your text"}')
        self.reply(200, text=generate(prompt))


if len(sys.argv) > 1:
    print(generate(sys.argv[1]))
else:
    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    port = int(os.environ.get("PORT", "8000"))
    ThreadingHTTPServer(("", port), Handler).serve_forever()

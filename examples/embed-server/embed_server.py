"""Answers a POST of some text with that text's embedding."""

from __future__ import annotations

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENIZER = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
SESSION = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
LARGEST_REQUEST = 16 << 10


def embed(text: str) -> list[float]:
    tokens = TOKENIZER.encode(text)
    inputs = {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }
    of_tokens = SESSION.run(None, inputs)[0][0]
    return [float(it) for it in of_tokens[: sum(tokens.attention_mask)].mean(axis=0)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LARGEST_REQUEST:
            return self.send_error(413, f"send at most {LARGEST_REQUEST} bytes")
        vector = embed(self.rfile.read(int(length)).decode(errors="replace"))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"size": len(vector), "vector": vector}).encode())


def main() -> None:
    port = int(os.environ.get("PORT", "8000"))
    ThreadingHTTPServer(("", port), Handler).serve_forever()

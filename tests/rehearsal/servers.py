"""The loopback servers that the mirror settings lead to."""

import atexit
import functools
import http.server
import json
import os
import socket
import subprocess
import threading
import time

from common import WORK, write


class Hosts(http.server.SimpleHTTPRequestHandler):
    """Files, indexes, git repositories and their LFS objects, each below the name of its real host."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        if "git-upload-pack" in self.path:
            self.git(b"")
        else:
            super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.endswith("/objects/batch"):
            return self.git(body)
        objects = json.loads(body)["objects"]
        for item in objects:
            item["actions"] = {
                "download": {"href": f"http://{self.headers['Host']}/lfs/{item['oid']}"}
            }
        self.reply(
            b"Content-Type: application/json\r\n\r\n"
            + json.dumps({"objects": objects}).encode()
        )

    def git(self, body):
        path, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        self.reply(
            subprocess.check_output(
                ["git", "http-backend"], input=body, env={**os.environ, **variables}
            )
        )

    def reply(self, headers_and_body):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + headers_and_body)


def hosts(folder):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Hosts, directory=str(folder))
    )
    # mlimg hangs up on a whole file where it asked for a range.
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def registry():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    host = "{}:{}".format(*address)
    storage = {"filesystem": {"rootdirectory": str(WORK / "registry")}}
    write(
        WORK / "registry.yml",
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": host}}),
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    atexit.register(
        subprocess.Popen(
            ["docker-registry", "serve", WORK / "registry.yml"], **quiet
        ).kill
    )
    for _ in range(100):
        with socket.socket() as client:
            if client.connect_ex(address) == 0:
                return host
        time.sleep(0.1)
    raise SystemExit("docker-registry did not start")

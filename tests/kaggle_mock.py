"""Mocks of Kaggle's notebooks, and of its API, which the real client uses as its HTTP proxy."""

import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

KEY = "not-a-real-key"
SHUTDOWN_POLL_INTERVAL_SECONDS = 0.05


def execute_bundle(root, python=sys.executable):
    """Execute the notebook of the bundle in root/kaggle/input, with `root` as the file system's."""
    (notebook_path,) = root.glob("kaggle/input/**/notebook.ipynb")
    cells = json.loads(notebook_path.read_text())["cells"]
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    variables = {"TMPDIR": root / "tmp", "XDG_STATE_HOME": root / "state"}
    for directory in (root / "kaggle/working", *variables.values()):
        directory.mkdir(exist_ok=True)
    result = subprocess.run(
        [python, "-c", source.replace('"/kaggle', f'"{root}/kaggle')],
        cwd=root / "kaggle/working",
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


class Kaggle(HTTPServer):
    """A server on the loopback interface."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.requests = {}  # the body of the last request to each endpoint
        self.files = {}  # the text of each member of the competition's archive
        # Each endpoint's (status, JSON body), or a list of those for successive requests.
        self.responses = {
            "StartSubmissionUpload": (
                200,
                {"token": "blob", "createUrl": "http://localhost/Upload"},
            ),
            "Upload": (200, {}),
            "CreateSubmission": (200, {"ref": 7, "message": "Successfully submitted"}),
            "GetSubmission": (
                200,
                {"ref": 7, "status": "COMPLETE", "publicScore": "0.1234", "privateScore": "0.125"},
            ),
        }
        threading.Thread(
            target=self.serve_forever, args=(SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True
        ).start()

    def build_archive(self):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, text in self.files.items():
                archive.writestr(name, text)
        return buffer.getvalue()


class _RequestHandler(BaseHTTPRequestHandler):
    def dispatch_request(self):
        endpoint = self.path.rsplit("/", 1)[-1]
        self.server.requests[endpoint] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if endpoint in self.server.responses:
            responses = self.server.responses[endpoint]
            status, body = responses.pop(0) if isinstance(responses, list) else responses
            self.write_response(status, json.dumps(body).encode(), "application/json")
        elif endpoint == "DownloadDataFiles":
            self.write_response(302, b"", "text/plain", Location="http://localhost/data.zip")
        elif endpoint == "data.zip":
            self.write_response(200, self.server.build_archive(), "application/zip")
        else:
            self.write_response(404, b"", "text/plain")

    do_GET = do_POST = do_PUT = dispatch_request

    def write_response(self, status, body, content_type, **extra_headers):
        self.send_response(status)
        headers = {"Content-Type": content_type, "Content-Length": len(body), **extra_headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass

"""A file server on loopback with range requests and faults on demand.

It runs in a process of its own, because GDAL holds the GIL during some requests.
"""

import contextlib
import dataclasses
import http.server
import re
import subprocess
import sys
from pathlib import Path


@dataclasses.dataclass
class RangeServer:
    """Both processes keep their state in files of the served directory."""

    directory: Path
    url: str = ""

    def inject_faults(self, fault, count):
        """Fail the next `count` GET requests. `fault` is an HTTP status, `truncate` or `disconnect`."""
        (self.directory / ".faults").write_text(f"{fault} " * count)

    def count_remaining_faults(self):
        return len(self.read_faults())

    def read_faults(self):
        return (self.directory / ".faults").read_text().split()

    def count_sent_bytes(self):
        return int((self.directory / ".sent").read_text())


@contextlib.contextmanager
def serve_files(directory):
    (directory / ".faults").write_text("")
    (directory / ".sent").write_text("0")
    with subprocess.Popen([sys.executable, "-I", "-S", __file__], cwd=directory, stdout=subprocess.PIPE) as process:
        try:
            yield RangeServer(directory, f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.terminate()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        state, path = RangeServer(Path()), Path(self.translate_path(self.path))
        fault, *remaining_faults = state.read_faults() or [""]
        state.inject_faults(fault, len(remaining_faults))
        if fault == "disconnect":
            return
        if fault.isdigit() or not path.is_file():
            self.send_error(int(fault) if fault.isdigit() else 404)
            return
        content = body = path.read_bytes()
        range_match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if range_match else 200)
        if range_match:
            body = content[int(range_match[1]) : int(range_match[2]) + 1]
            self.send_header(
                "Content-Range", f"bytes {range_match[1]}-{int(range_match[1]) + len(body) - 1}/{len(content)}"
            )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        Path(".sent").write_text(str(state.count_sent_bytes() + len(body)))
        self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()

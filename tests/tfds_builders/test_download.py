import http.server
import io
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mtlcc_keras.core.errors import InputError
from tfds_builders.archive import download_zip, locate_archive


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_random_zip(seed, size=300_000):
    return make_zip({"noise": np.random.default_rng(seed).bytes(size)})


class RangeRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start_offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        server.requested_offsets.append(start_offset)
        if self.path != "/file.zip" or start_offset >= len(server.content):
            return self.send_error(416 if start_offset else 404)
        self.send_response(206 if start_offset else 200)
        self.send_header("Content-Length", len(server.content) - start_offset)
        self.send_header("ETag", f'"{hash(server.content)}"')
        self.end_headers()
        self.wfile.write(server.content[start_offset : server.truncation_offset])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.content, server.truncation_offset, server.supports_ranges, server.requested_offsets = (
            make_random_zip(0),
            None,
            True,
            [],
        )
        server.url = f"http://127.0.0.1:{server.server_port}/file.zip"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def interrupted_download_path(server, tmp_path):
    server.truncation_offset = 200_000
    with pytest.raises(InputError, match="again to resume"):
        download_zip(server.url, tmp_path / "file.zip")
    assert not (tmp_path / "file.zip").exists()
    server.truncation_offset = None
    return tmp_path / "file.zip"


def test_interrupted_download_resumes(server, interrupted_download_path):
    download_zip(server.url, interrupted_download_path)
    assert interrupted_download_path.read_bytes() == server.content
    assert server.requested_offsets[-1] > 100_000
    assert list(interrupted_download_path.parent.iterdir()) == [interrupted_download_path]


@pytest.mark.parametrize(
    "server_changes",
    [{"supports_ranges": False}, {"content": make_random_zip(1)}, {"content": make_random_zip(1, 100)}],
    ids=len,
)
def test_download_restarts_if_it_cannot_resume(server, interrupted_download_path, server_changes):
    vars(server).update(server_changes)
    download_zip(server.url, interrupted_download_path)
    assert interrupted_download_path.read_bytes() == server.content


def test_http_error_and_non_zip_content_are_rejected(server, tmp_path):
    with pytest.raises(InputError, match="404"):
        download_zip(server.url + "x", tmp_path / "file.zip")
    server.content = b"<html>Please log in</html>"
    with pytest.raises(InputError, match="valid zip file"):
        download_zip(server.url, tmp_path / "file.zip")
    assert not (tmp_path / "file.zip").exists()


def test_partial_download_of_another_program_is_preserved(server, tmp_path):
    (tmp_path / "file.zip.part").write_text("browser")
    download_zip(server.url, tmp_path / "file.zip")
    assert (tmp_path / "file.zip.part").read_text() == "browser"


def test_no_request_is_sent_without_the_download_flag(server, tmp_path):
    for source in (None, tmp_path / "absent"):
        with pytest.raises(InputError, match="`download=True`"):
            locate_archive(source, False, server.url, "file.zip")
    assert server.requested_offsets == []


def test_prepare_downloads_once_into_the_cache(mtlcc, server, reference_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = filter(Path.is_file, (reference_dir / "ijgi18").rglob("*"))
    server.content = make_zip({str(path.relative_to(reference_dir)): path.read_bytes() for path in files})
    for output_name in ("first", "second"):
        assert "train 10" in mtlcc(
            "prepare", "ijgi18", "--download", "--url", server.url, "--out", tmp_path / output_name
        )
    assert server.requested_offsets == [0]
    assert len(list((tmp_path / "cache").rglob("data_IJGI18.zip"))) == 1

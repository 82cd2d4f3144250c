"""Archives in Libri-Light's layout, and a web server for them on 127.0.0.1."""

import contextlib
import hashlib
import http.server
import io
import json
import tarfile
import threading


def layout(flacs, subset="small"):
    """By name, each file with its JSON. `flacs` are (speaker, content, voice activity)."""
    members = {}
    for number, (speaker, content, activity) in enumerate(flacs):
        about = {
            "speaker": speaker,
            "book_meta": {"id": "1"},
            "snr": float("nan"),
            "voice_activity": activity,
        }
        stem = f"{subset}/{speaker}/a_book_librivox_64kb_mp3/chapter_{number:02d}"
        members |= {f"{stem}.flac": content, f"{stem}.json": json.dumps(about).encode()}
    return members


def tar(members, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            entry = content if isinstance(content, tarfile.TarInfo) else tarfile.TarInfo(name)
            entry.size = 0 if entry is content else len(content)
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return packed.getvalue()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "=0-").split("=")[1][:-1]) if server.ranges else 0
        server.starts.append(start)
        self.send_response(416 if start >= len(server.content) else 206 if start else 200)
        self.send_header("Content-Length", str(max(0, len(server.content) - start)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(server.content[start : server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(content, cuts=(), ranges=True):
    """Its first answers break off at the bytes in `cuts`. `flags` are those that download from it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.content, server.cuts, server.ranges, server.starts = content, list(cuts), ranges, []
        server.flags = [
            f"--url=http://127.0.0.1:{server.server_port}/a",
            f"--checksum=md5:{hashlib.md5(content).hexdigest()}",
        ]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()

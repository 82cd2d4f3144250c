"""Cloud Storage's JSON API in memory, on 127.0.0.1: what gcsfs and TensorStore use of it.

python tests/emulator.py [SECONDS that each read waits] prints its address and serves until its input ends.
"""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import json
import re
import subprocess
import sys
import urllib.parse

import google_crc32c
from aiohttp import web

BUCKET, _PAGE = "bucket", 50


def environment(address):
    """Points every client at the emulator, and keeps them from looking for credentials."""
    return {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
    }


@contextlib.contextmanager
def running(delay=0.0):
    """Yields the address."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, __file__, str(delay)], stdin=pipe, stdout=pipe, text=True
    ) as server:
        yield server.stdout.readline().strip()


def _error(kind, message):
    return kind(
        text=json.dumps({"error": {"code": kind.status_code, "message": message}}),
        content_type="application/json",
    )


class Storage:
    def __init__(self, delay):
        self.delay, self.objects, self.uploads, self.numbers = delay, {}, {}, itertools.count(1)

    def check(self, name, query):
        generation = self.objects[name][1]["generation"] if name in self.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise _error(
                web.HTTPPreconditionFailed, "At least one of the pre-conditions you specified did not hold."
            )
        if query.get("ifGenerationNotMatch") == generation:
            raise web.HTTPNotModified

    def store(self, name, content, query):
        self.check(name, query)
        about = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(next(self.numbers)),
            "metageneration": "1",
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            **dict.fromkeys(["updated", "timeCreated"], "2027-01-01T00:00:00.000Z"),
        }
        self.objects[name] = content, about
        return web.json_response(about)

    async def bucket(self, request):
        return web.json_response({"kind": "storage#bucket", "name": BUCKET})

    async def listing(self, request):
        query = request.query
        prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), {}
        for name, (_, about) in self.objects.items():
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get(
                "endOffset", "\U0010ffff"
            ):
                head, folder, _ = name[len(prefix) :].partition(delimiter or "\0")
                entries[prefix + head + folder] = None if folder else about
        names = sorted(name for name in entries if name > query.get("pageToken", ""))
        page = names[: min(_PAGE, int(query.get("maxResults", _PAGE)))]
        answer = {
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if page != names else None,
        }
        return web.json_response({"kind": "storage#objects"} | {key: x for key, x in answer.items() if x})

    async def object(self, request):
        name, media = request.match_info["name"], request.query.get("alt") == "media"
        if media:
            await asyncio.sleep(self.delay)
        if name not in self.objects:
            raise _error(web.HTTPNotFound, f"No such object: {BUCKET}/{name}")
        self.check(name, request.query)
        content, about = self.objects[name]
        if request.method == "DELETE":
            del self.objects[name]
            return web.Response(status=204)
        if not media:
            return web.json_response(about)
        headers = {
            "x-goog-generation": about["generation"],
            "x-goog-hash": f"crc32c={about['crc32c']}",
            "x-goog-stored-content-length": about["size"],
        }
        if "Range" not in request.headers:
            return web.Response(body=content, headers=headers)
        start, stop, _ = request.http_range.indices(len(content))
        if start >= len(content):
            raise _error(web.HTTPRequestRangeNotSatisfiable, "Request range not satisfiable")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return web.Response(status=206, body=content[start:stop], headers=headers)

    async def move(self, request):
        return self.store(request.match_info["to"], self.objects.pop(request.match_info["name"])[0], {})

    async def upload(self, request):
        query, body = request.query, await request.read()
        if "upload_id" in query:
            name, conditions, content = self.uploads[query["upload_id"]]
            start, total = re.fullmatch(
                r"bytes (?:(\d+)--?\d+|\*)/(\d+|\*)", request.headers["Content-Range"]
            ).groups()
            content[int(start or len(content)) :] = body
            if total == str(len(content)):
                return self.store(name, bytes(content), conditions)
            return web.Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"})
        if query["uploadType"] == "media":
            return self.store(query["name"], body, query)
        if query["uploadType"] == "multipart":
            boundary = request.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            newline = re.search(rb"\r?\n", body)[0]  # the client's own: content may end in a \r
            _, *parts, _ = (newline + body).split(newline + b"--" + boundary)
            about, content = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            return self.store(json.loads(about)["name"], content, query)
        number = str(next(self.numbers))
        self.uploads[number] = query.get("name") or json.loads(body)["name"], query, bytearray()
        return web.Response(
            headers={"Location": str(request.url.with_query(uploadType="resumable", upload_id=number))}
        )


@web.middleware
async def _one_bucket(request, handler):
    if urllib.parse.unquote(request.match_info.get("bucket", "")) != BUCKET:
        raise _error(web.HTTPNotFound, "The specified bucket does not exist.")
    return await handler(request)


async def _serve(delay):
    storage, app = Storage(delay), web.Application(client_max_size=2**33, middlewares=[_one_bucket])
    root = "/storage/v1/b/{bucket}"
    app.router.add_get(root, storage.bucket)
    app.router.add_get(root + "/o", storage.listing)
    app.router.add_post(root + "/o/{name:.+}/moveTo/o/{to:.+}", storage.move)
    app.router.add_route("*", root + "/o/{name:.+}", storage.object)
    app.router.add_get("/download" + root + "/o/{name:.+}", storage.object)
    app.router.add_route("*", "/upload" + root + "/o", storage.upload)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(float(sys.argv[1])))

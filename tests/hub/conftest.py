import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import ENVIRONMENT


class Hub(BaseHTTPRequestHandler):
    """The few routes of the Hub that a push and a pull use. Each repository is a list of commits."""

    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/validate-yaml":
            types = re.findall(r"dataset:\n(?: +.*\n)*? +type: (.*)", json.loads(body)["content"])
            if all(re.fullmatch(r"([\w-]+/)?[\w.-]+", name, re.ASCII) for name in types):
                return self.answer({})
            return self.answer({"errors": [{"message": "dataset.type is not an id"}]}, 400)
        if self.headers["Authorization"] != "Bearer test":
            return self.answer({"error": "no token"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            status = 409 if name in server.commits else 200
            if status == 200:
                server.private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            server.commits.setdefault(name, [{}])
            return self.answer({"url": f"{server.url}/{name}"}, status)
        name, action = re.match(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.answer({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if name == "me/dropped":
            self.close_connection = True
            return None
        commits = server.commits[name]
        commits.append(dict(commits[-1]))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                commits[-1][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del commits[-1][line["value"]["path"]]
        number = f"{len(commits) - 1:040x}"
        return self.answer({"commitUrl": f"{server.url}/{name}/commit/{number}", "commitOid": number})

    def whoami(self):
        token = self.headers["Authorization"].removeprefix("Bearer ")
        role = {"test": "write", "reader": "read", "scoped": "fineGrained"}.get(token)
        if role is None:
            return self.answer({"error": "refused"}, 429 if token == "hasty" else 401)
        return self.answer({"name": "me", "orgs": [{"name": "Lab"}], "auth": {"accessToken": {"role": role}}})

    def describe(self, name, action, revision):
        if name not in self.server.commits:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        commits = self.server.commits[name]
        number = len(commits) - 1 if revision in (None, "main") else int(revision, 16)
        if action != "tree":
            return self.answer({"id": name, "sha": f"{number:040x}", "private": self.server.private.get(name, False)})
        entries = [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in commits[number].items()
        ]
        return self.answer(entries)

    def do_GET(self):
        if self.path == "/api/whoami-v2":
            return self.whoami()
        if listing := re.fullmatch(
            r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/(\w+))?", self.path.partition("?")[0]
        ):
            return self.describe(*listing.groups())
        match = re.match(r"/(.+)/resolve/(\w+)/(.+)", self.path)
        if not match or match[1] not in self.server.commits:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        commits = self.server.commits[match[1]]
        number = len(commits) - 1 if match[2] == "main" else int(match[2], 16)
        content, commit = commits[number].get(match[3]), f"{number:040x}"
        if content is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.answer(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A Hub on the loopback address, and the `environment` in which a new process uses it."""
    home = str(tmp_path_factory.mktemp("hf"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.commits, server.private = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("HF_")}
        server.environment |= {
            "HF_ENDPOINT": server.url,
            "HF_HOME": home,
            "HF_TOKEN": "test",
        }
        server.environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_diagrams(undrawn):
    pass

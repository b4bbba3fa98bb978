"""A model hub on loopback, which the real huggingface_hub client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(handler):
    """The address of a server that lasts as long as the block."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=(), *, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client has given up waiting
                self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


class MockHub:
    def __init__(self):
        self.branches = {}  # repository: {branch: commit}
        self.commits = {}  # commit: {file: content}
        self.gated = set()  # commits
        self.drops = {}  # commit: how many downloads of its weights break off halfway
        self.stalls = set()  # commits whose weights arrive halfway, and go on when `answering` is set
        self.lists_branches = True
        self.has_checksums = True  # a mirror's tags may say nothing of a file's content
        self.tags = set()  # the names among `branches` that are listed as tags
        self.limits = {}  # a word in the path: the headers of each 429 that such requests get first
        self.answering = threading.Event()  # listings wait for it
        self.answering.set()
        self.requests = []
        self.downloads = []  # (commit, file), once whole
        self.authorizations = set()
        self.pauses = []  # seconds that the client would have slept

    def publish(self, repository, branch, folder=None):
        """Point the branch at a new commit that holds the folder's files."""
        commit = hashlib.sha1(f"{repository} {branch} {len(self.commits)}".encode()).hexdigest()
        files = {x.name: x.read_bytes() for x in Path(folder).iterdir()} if folder else {}
        self.commits[commit] = {"README.md": b"A mock.", **files}
        self.branches.setdefault(repository, {})[branch] = commit
        return commit

    def weight_downloads(self):
        return [(commit, name) for commit, name in self.downloads if name.endswith((".safetensors", ".bin", ".pt"))]

    def answer(self, request):
        path = unquote(urlsplit(request.path).path)
        self.requests.append(path)
        self.authorizations.add(request.headers.get("Authorization"))
        for word, refusals in self.limits.items():
            if word in path and refusals:
                return request.reply(429, headers=refusals.pop(0))
        found = re.fullmatch(r"/api/models/(.+?)/(refs|revision/(.+))", path) or re.fullmatch(
            r"/(.+?)/(resolve)/([^/]+)/(.+)", path
        )
        if not found or found[1] not in self.branches:
            return request.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repository, branches = found[1], self.branches[found[1]]
        if found[2] == "refs":
            refs = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": x} for name, x in branches.items()]
            tags = [ref for ref in refs if ref["name"] in self.tags]
            body = json.dumps({"branches": [x for x in refs if x not in tags], "converts": [], "tags": tags}).encode()
            self.answering.wait()
            return request.reply(200, body) if self.lists_branches else request.reply(403)
        commit = branches.get(found[3], found[3])
        if commit not in self.commits:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if found[2] == "resolve":
            return self._send_file(request, commit, found[4])
        siblings = [{"rfilename": name, "size": len(content)} for name, content in self.commits[commit].items()]
        return request.reply(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())

    def _send_file(self, request, commit, name):
        if commit in self.gated:
            # A careless server might echo the token.
            echo = f"{request.headers.get('Authorization')} has no access"
            return request.reply(401, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": echo})
        content = self.commits[commit].get(name)
        if content is None:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        cut = request.command == "GET" and name == "model.safetensors" and self.drops.get(commit, 0) > 0
        if cut:
            self.drops[commit] -= 1
        elif request.command == "GET":
            self.downloads.append((commit, name))
        tag = hashlib.sha256(content) if self.has_checksums else hashlib.md5(f"{commit}{name}".encode())
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag.hexdigest()}"'}
        stalls = request.command == "GET" and name == "model.safetensors" and commit in self.stalls
        request.reply(200, content, headers, cut=cut or stalls)
        return stalls and self.answering.wait()


def close_session():
    from huggingface_hub import utils

    (getattr(utils, "close_session", None) or utils.reset_sessions)()


def set_offline(monkeypatch, offline):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    close_session()  # clients before 1.0 read the setting when they open one


@contextmanager
def mock_hub(monkeypatch, folder):
    """Point this process and its children at a new hub, with empty caches in `folder`."""
    from huggingface_hub import HfApi, constants, file_download, hf_hub_url

    hub = MockHub()

    class HubHandler(Handler):
        def do_GET(self):
            hub.answer(self)

        do_HEAD = do_GET

    with serving(HubHandler) as address:
        home = Path(folder, "hf")
        for name, value in {"HF_ENDPOINT": address, "HF_HOME": home, "BBP_CACHE": Path(folder, "cache")}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The client read its settings when it was imported.
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE  # of which clients before 1.0 keep a copy
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("lab/model", "config.json").startswith(address)
        assert HfApi().endpoint == address
        monkeypatch.setattr("time.sleep", hub.pauses.append)  # between retries
        close_session()
        yield hub
        hub.answering.set()
        close_session()

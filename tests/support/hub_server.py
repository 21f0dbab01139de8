"""A Hugging Face Hub on the loopback interface, with just enough of its API for the real client."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

WRITE_TOKEN, READ_TOKEN = "hf_" + "w" * 30, "hf_" + "r" * 30
NARROW_TOKEN = "hf_" + "n" * 30
_IN_LFS = (".safetensors", ".png")


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: list = field(default_factory=list)
    """Each as {path: bytes}."""
    titles: dict = field(default_factory=dict)
    """Of the commits that came through the API, by their index."""

    def last_commit(self, name):
        """The commit that gave a file its present content."""
        index = len(self.commits) - 1
        while index and self.commits[index - 1].get(name) == self.files.get(name):
            index -= 1
        title = self.titles.get(index, f"Update {name}")
        return {"id": self.sha(self.commits[index]), "title": title, "date": "2026-01-01T00:00:00.000Z"}

    @property
    def files(self):
        return self.commits[-1] if self.commits else {}

    def sha(self, files):
        return hashlib.sha1(
            repr([(name, hashlib.sha1(data).hexdigest()) for name, data in sorted(files.items())]).encode()
        ).hexdigest()

    def at(self, revision):
        return (
            self.files
            if revision == "main"
            else next((files for files in self.commits if self.sha(files) == revision), None)
        )


class Hub:
    def __init__(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.reset()
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.blobs, self.downloads = {}, {}, []
        self.drop = None
        """A pattern: matching requests have their connection closed without an answer."""
        self.silence = 0
        """Seconds that they are kept waiting first."""
        self.limited, self.limit_headers = [], {}
        """Patterns: each has one matching request refused with 429."""
        self.scopes, self.has_licence, self.offers_xet = [], False, False

    def publish(self, name, folder, **options):
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.repos.setdefault(name, Repo(**options)).commits.append(files)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, body=None, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def refuse(self, status, code):
        self.answer({"error": code}, status, X_Error_Code=code)

    def route(self):
        path = unquote(urlparse(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.hub.drop and re.search(self.hub.drop, path):
            time.sleep(self.hub.silence)
            return self.connection.close()
        if pattern := next((pattern for pattern in self.hub.limited if re.search(pattern, path)), None):
            self.hub.limited.remove(pattern)
            return self.answer({"error": "Too many requests"}, 429, **self.hub.limit_headers)
        repo = r"([^/]+/[^/]+)"
        for pattern, handle in {
            r"/api/whoami-v2": self.whoami,
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": self.validate,
            r"/lfs/(\w+)": self.store,
            rf"/api/(?:models|datasets)/{repo}(?:/revision/([^/]+))?": self.info,
            rf"/api/(?:models|datasets)/{repo}/tree/([^/]+)/?(.*)": self.tree,
            rf"/api/datasets/{repo}/paths-info/([^/]+)": self.paths_info,
            rf"/api/models/{repo}/settings": self.settings,
            rf"/api/models/{repo}/preupload/main": self.preupload,
            rf"/api/models/{repo}/commit/main": self.commit,
            rf"/{repo}\.git/info/lfs/objects/batch": self.batch,
            rf"(?:/datasets)?/{repo}/resolve/([^/]+)/(.+)": self.resolve,
        }.items():
            if match := re.fullmatch(pattern, path):
                if not pattern.count(repo):
                    return handle(*match.groups())
                found = self.hub.repos.get(match[1])
                if found is None or (found.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
                    return self.refuse(404, "RepoNotFound")
                if self.command in ("POST", "PUT") and handle != self.paths_info and self.token != WRITE_TOKEN:
                    return self.refuse(403, "Forbidden")
                self.name = match[1]
                return handle(found, *match.groups()[1:])
        return self.answer(status=404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def whoami(self):
        role = {WRITE_TOKEN: "write", READ_TOKEN: "read", NARROW_TOKEN: "fineGrained"}.get(self.token)
        account = {
            "name": "me",
            "orgs": [{"name": "processes", "roleInOrg": "write"}],
            "auth": {"accessToken": {"role": role}},
        }
        if role == "fineGrained":
            account["auth"]["accessToken"]["fineGrained"] = {"scoped": self.hub.scopes}
        self.answer(account if role else {"error": "Invalid credentials"}, 200 if role else 401)

    def create(self):
        wish = json.loads(self.body)
        owner = wish.get("organization") or "me"
        if self.token != WRITE_TOKEN or owner not in ("me", "processes"):
            return self.refuse(403 if self.token in (READ_TOKEN, WRITE_TOKEN) else 401, "Forbidden")
        name = f"{owner}/{wish['name']}"
        status = 409 if name in self.hub.repos else 200
        self.hub.repos.setdefault(name, Repo(private=wish.get("visibility") == "private"))
        return self.answer({"url": f"{self.hub.url}/{name}"}, status)

    def validate(self):
        import yaml

        metadata = yaml.safe_load(re.match(r"---\n(.*?)\n---\n", json.loads(self.body)["content"], re.DOTALL)[1])
        valid = re.fullmatch(r"[\w.-]+/[\w.-]+", metadata.get("base_model", "a/b"))
        self.answer({} if valid else {"errors": [{"message": "base_model is not a model id"}]}, 200 if valid else 400)

    def store(self, oid):
        self.hub.blobs[oid] = self.body
        self.answer()

    def info(self, repo, revision):
        files = repo.at(revision or "main")
        if files is None:
            return self.refuse(404, "RevisionNotFound")
        siblings = {name: {"rfilename": name} for name in files}
        if "blobs=true" in self.path.lower():
            for name, data in files.items():
                siblings[name]["size"] = len(data)
                if name.endswith(_IN_LFS):
                    sha256 = hashlib.sha256(data).hexdigest()
                    siblings[name]["lfs"] = {"sha256": sha256, "size": len(data), "pointerSize": 130}
        return self.answer(
            {
                "id": self.name,
                "sha": repo.sha(files),
                "private": repo.private,
                "siblings": list(siblings.values()),
                "gated": "auto" if repo.gated else False,
            }
        )

    def listing(self, files):
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        return entries + [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]

    def tree(self, repo, revision, folder):
        deep = "recursive=true" in self.path.lower()
        inside = [
            entry for entry in self.listing(repo.at(revision)) if entry["path"].startswith(folder + "/" * bool(folder))
        ]
        if "expand=true" in self.path.lower():
            inside = [entry | {"lastCommit": repo.last_commit(entry["path"])} for entry in inside]
        if folder and not inside:
            return self.refuse(404, "EntryNotFound")
        return self.answer([entry for entry in inside if deep or entry["path"].rpartition("/")[0] == folder])

    def paths_info(self, repo, revision):
        wanted = re.findall(r"paths=([^&]+)", unquote(self.body.decode()))
        self.answer([entry for entry in self.listing(repo.at(revision)) if entry["path"] in wanted])

    def settings(self, repo):
        wish = json.loads(self.body)
        repo.private = wish.get("private", wish.get("visibility") == "private")
        self.answer()

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(_IN_LFS) else "regular" for path in paths]
        self.answer(
            {
                "files": [
                    {"path": path, "uploadMode": mode, "shouldIgnore": False}
                    for path, mode in zip(paths, modes, strict=True)
                ]
            }
        )

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        self.answer(
            {
                "objects": [
                    one | {"actions": {"upload": {"href": f"{self.hub.url}/lfs/{one['oid']}"}}} for one in objects
                ]
            }
        )

    def commit(self, repo):
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header":
                if value.get("parentCommit") not in (None, repo.sha(repo.files)):
                    return self.refuse(412, "A commit has happened since")
                repo.titles[len(repo.commits)] = value["summary"]
            elif line["key"] in ("file", "lfsFile"):
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if line["key"] == "file" else self.hub.blobs[value["oid"]]
                )
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        repo.commits.append(files)
        sha = repo.sha(files)
        return self.answer({"commitUrl": f"{self.hub.url}/{self.name}/commit/{sha}", "commitOid": sha})

    def resolve(self, repo, revision, path):
        files = repo.at(revision)
        if repo.gated and not (self.hub.has_licence and self.token in (READ_TOKEN, WRITE_TOKEN)):
            return self.refuse(403, "GatedRepo")
        if files is None or path not in files:
            return self.refuse(404, "RevisionNotFound" if files is None else "EntryNotFound")
        data, headers = (
            files[path],
            {"ETag": f'"{hashlib.sha256(files[path]).hexdigest()}"', "X_Repo_Commit": repo.sha(files)},
        )
        if self.hub.offers_xet and path.endswith(".safetensors"):  # and then has no Xet service to give
            route = f"{self.hub.url}/api/models/{self.name}/xet-read-token/main"
            headers |= {"X_Xet_Hash": headers["ETag"].strip('"'), "X_Xet_Refresh_Route": route}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(data[int(span[1]) : int(span[2]) + 1], 206, **headers)
        if self.command == "GET":
            self.hub.downloads.append(path)
        return self.answer(data, **headers)

"""A stand-in for Drive: each machine sees its own writes at once, and the others get them late, or never."""

from dataclasses import dataclass
from pathlib import Path


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put_contents(folder, files):
    """Leave exactly these files, and do not touch those that are right already."""
    there = contents(folder)
    for name in there.keys() - files.keys():
        (folder / name).unlink()
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for name, content in files.items():
        if there.get(name) != content:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


@dataclass
class Write:
    machine: str
    name: str
    content: bytes | None
    """None deletes the file."""


class Drive:
    def __init__(self, mount):
        self.mount, self.cloud, self.waiting, self.shown = Path(mount), {}, [], {}

    def connect(self, machine):
        self.shown = dict(self.cloud)
        for write in self.waiting:
            if write.machine == machine:
                _apply(write, self.shown)
        self.mount.mkdir(parents=True, exist_ok=True)
        put_contents(self.mount, self.shown)

    def disconnect(self, machine):
        now = contents(self.mount)
        changed = sorted(name for name in now | self.shown if now.get(name) != self.shown.get(name))
        self.waiting += [Write(machine, name, now.get(name)) for name in changed]

    def upload(self, random, trouble):
        """`trouble` is the share of writes that are delayed, cut off or dropped. With any, they also change order."""
        writes, self.waiting = self.waiting, []
        if trouble:
            random.shuffle(writes)
        for write in writes:
            fate = random.choice(["delay", "delay", "cut", "drop"]) if random.random() < trouble else "arrive"
            if fate == "delay":
                self.waiting.append(write)
            elif fate == "cut" and write.content:
                length = random.choice([0, random.randrange(len(write.content))])
                _apply(Write(write.machine, write.name, write.content[:length]), self.cloud)
            elif fate != "drop":
                _apply(write, self.cloud)

    def rename(self, mount):
        self.mount.mkdir(parents=True, exist_ok=True)
        self.mount = self.mount.rename(mount)


def _apply(write, files):
    if write.content is None:
        files.pop(write.name, None)
    elif not any(name.startswith(f"{write.name}/") or write.name.startswith(f"{name}/") for name in files):
        files[write.name] = write.content

"""Uploads as the browser sends them."""

import io
import zipfile

from nbtrain.projects.upload_batch import Batch


def upload(project, files):
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    batch = Batch([(name, len(content)) for name, content in files.items()])
    content = b"".join(files.values())
    batch.add(0, content[:5])
    batch.add(len(content[:5]), content[5:])
    with batch.scratch:
        return project.receive(batch.files())


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()

"""Uploads as the browser sends them."""

import io
import zipfile

from nbtrain.projects.uploads import Batch


def upload(project, files):
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    batch = Batch([(name, len(content)) for name, content in files.items()])
    for index, content in enumerate(files.values()):
        batch.add(index, 0, content[:5])
        batch.add(index, len(content[:5]), content[5:])
    with batch.scratch:
        return project.receive(batch.files())


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()

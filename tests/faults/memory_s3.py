"""S3 in memory, behind the calls of s3fs that tacl makes. A folder appears and goes one object at a time."""

import os
from datetime import UTC, datetime
from zlib import crc32

from faults.kernel import kernel
from faults.network import Service


class S3(Service):
    """`on_change` is told each URL whose object has changed, and what it held before."""

    name, latency_s = "store", 0.008

    def __init__(self, note, on_change):
        super().__init__(note)
        self.objects, self._written_s, self._on_change = {}, {}, on_change
        # How many objects each folder has, at any depth.
        self._folders = {}

    def under(self, url, prefix=""):
        prefix = f"{url}/{prefix}"
        return sorted(name for name in self.objects if name.startswith(prefix)) if self._folders.get(url) else []

    def info(self, url):
        if not self.call(lambda _: url in self.objects or self._folders.get(url)):
            raise FileNotFoundError(url)
        return {"name": url}

    def metadata(self, url):
        self.cat_file(url)

    def cat_file(self, url, start=0):
        if (data := self.call(lambda _: self.objects.get(url))) is None:
            raise FileNotFoundError(url)
        return data

    def pipe_file(self, url, data, mode="overwrite"):
        def put(process):
            if mode == "create" and url in self.objects:
                raise FileExistsError(url)
            self._change(process, url, data)

        self.call(put, writes=True)

    def put_file(self, path, url):
        with open(path, "rb") as file:
            self.pipe_file(url, file.read())

    def get_file(self, url, path):
        data = self.cat_file(url)
        with open(path, "wb") as file:
            file.write(data)

    def rm_file(self, url):
        self.call(lambda process: url in self.objects and self._change(process, url, None), writes=True)

    def find(self, url, detail=False, prefix=""):
        def listing(_):
            names = [url] if url in self.objects else self.under(url, prefix)
            return {name: {"size": len(data := self.objects[name]), "ETag": f"{crc32(data):x}"} for name in names}

        return self.call(listing)

    def ls(self, url, detail):
        def listing(_):
            names = dict.fromkeys(os.path.join(url, name[len(url) + 1 :].split("/")[0]) for name in self.under(url))
            return [{"name": name, "LastModified": self._written_s.get(name)} for name in names]

        return self.call(listing)

    def _change(self, process, url, data):
        before = self.objects.pop(url, None)
        if data is not None:
            self.objects[url], self._written_s[url] = data, datetime.fromtimestamp(kernel.now_s, UTC)
        folder, more = url, (data is not None) - (before is not None)
        while more and (folder := folder.rpartition("/")[0]):
            self._folders[folder] = self._folders.get(folder, 0) + more
        self._on_change(process, url, before)

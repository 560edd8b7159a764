"""The byte offsets of the samples in a shard, computed in the same pass as its checksum."""

import hashlib
import io
import tarfile
from array import array
from dataclasses import dataclass
from typing import IO, Any, Self, cast

from webdataset.tariterators import base_plus_ext

from ...runtime.errors import VlarmorError, wrap_errors
from ...runtime.storage import StoragePath, read_range
from .manifest import ShardEntry

_READ_CHUNK_BYTES = 1 << 20


class _HashingReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        self.digest.update(content := self._file.read(size))
        return content


@dataclass(frozen=True)
class TarIndex:
    """The checksum, sample keys and sample offsets of the tar file `path`, for random access."""

    path: StoragePath
    sha256: str
    keys: list[str]
    offsets: "array[int]"
    """Sample i occupies the byte range from `offsets[i]` to `offsets[i + 1]`."""

    @classmethod
    def build(cls, path: StoragePath) -> Self:
        """Index and hash the file `path`. A corrupt tar has no keys. Raises VlarmorError if it is unreadable."""
        keys, offsets = [], array("q")
        # The file is opened here, because webdataset would interpret its name as a URL or a command.
        with wrap_errors(path, OSError), path.open("rb") as file:
            stream = _HashingReader(file)
            try:
                with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|", bufsize=1 << 16) as tar:
                    for member in tar:
                        if (key := base_plus_ext(member.name)[0]) and keys[-1:] != [key]:
                            keys.append(key)
                            offsets.append(member.offset)
                    offsets.append(tar.offset)
            except tarfile.TarError:
                keys.clear()  # The caller's checksum or count check reports the corruption.
            while stream.read(_READ_CHUNK_BYTES):
                pass
        return cls(path, stream.digest.hexdigest(), keys, offsets)

    @classmethod
    def build_verified(cls, directory: StoragePath, entry: ShardEntry) -> Self:
        """Index the shard `entry` in `directory`. Raises VlarmorError if it is missing or differs from `entry`.

        A tar that is truncated between samples is still valid, so only this comparison detects it.
        """
        path = directory / entry.file
        if not path.is_file():
            raise VlarmorError(f"{path}: is missing")
        if (size := path.stat().st_size) != entry.bytes:
            raise VlarmorError(f"{path}: has {size} bytes, expected {entry.bytes}")
        if (index := cls.build(path)).sha256 != entry.sha256:
            raise VlarmorError(f"{path}: checksum mismatch; the file was modified after it was written")
        if len(index) != entry.counts.images:
            raise VlarmorError(f"{path}: contains {len(index)} images, expected {entry.counts.images}")
        return index

    def __len__(self) -> int:
        return len(self.keys)

    def read_members(self, index: int) -> dict[str, Any]:
        """Return the encoded members of the sample `index` by suffix, with `__key__` and `__url__`."""
        content = io.BytesIO(read_range(self.path, self.offsets[index], self.offsets[index + 1]))
        with wrap_errors(self.path, tarfile.TarError), tarfile.open(fileobj=content, mode="r:") as tar:
            files = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
            members: dict[Any, Any] = {base_plus_ext(name)[1]: file.read() for name, file in files if file}
        return members | {"__key__": self.keys[index], "__url__": str(self.path)}

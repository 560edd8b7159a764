"""Helper functions that write data sources and read them back."""

import io
import json
import pickle
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlarmor.data.loading import read_pairs
from vlarmor.data.settings import DataSettings


@pytest.fixture(scope="session")
def read_path():
    return lambda path, **options: read_pairs(DataSettings(path=str(path), **options))


@pytest.fixture(scope="module")
def read_annotations(read_path, tmp_path_factory):
    """A function that writes text, bytes or a JSON value to the file `notes`, and reads its pairs."""
    # The file name has no suffix, so each layout must be detected from its content.
    path = tmp_path_factory.mktemp("annotations") / "notes"

    def write_and_read(content, **options):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_path(path, **options)

    return write_and_read


@pytest.fixture(scope="session")
def read_contents():
    """A function that maps each image name to its bytes and captions, after a pickle round trip of the images."""

    def read_contents(pairs):
        images = pickle.loads(pickle.dumps(pairs.images))
        return {name: (images[index].read(), pairs.get_captions(index)) for index, name in enumerate(pairs.names)}

    return read_contents


@pytest.fixture(scope="session")
def get_captions_by_name():
    return lambda pairs: {name: pairs.get_captions(index) for index, name in enumerate(pairs.names)}


@pytest.fixture(scope="session")
def list_skipped():
    return lambda pairs: [(record.place.rpartition("/")[2], record.cause) for record in pairs.skipped]


@pytest.fixture(scope="session")
def write_files():
    def write_files(directory, files):
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(text.encode())

    return write_files


@pytest.fixture(scope="session")
def write_tar():
    def write_tar(path, *members):
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for name, text in members:
                info = tarfile.TarInfo(name)
                info.size = len(text)
                tar.addfile(info, io.BytesIO(text.encode()))

    return write_tar


@pytest.fixture(scope="session")
def write_parquet():
    return lambda path, **columns: pq.write_table(pa.table(columns), path, row_group_size=2)

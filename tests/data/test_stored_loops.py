"""A checkpoint of an earlier release goes on with exactly the batches that its run went on with."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.data.stored_loop import KINDS, SAVES, train


@pytest.mark.parametrize(
    ("release", "kind"),
    [("96a2be3", kind) for kind in KINDS] + [("f04d324", kind) for kind in KINDS if kind != "reproducible"],
)
def test_a_stored_loop_goes_on(release, kind, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"stored-loops-{release}.tar.xz")) as archive:
        rest = json.load(archive.extractfile(f"{kind}/rest.json"))
        for save in SAVES:
            (tmp_path / str(save)).write_bytes(archive.extractfile(f"{kind}/{save}").read())
    for save in SAVES:
        assert train(kind, tmp_path, resume=save)[save] == rest[str(save)], save

"""A file that replaces another lets nobody in who was kept out."""

import os
import struct

import numpy as np
import pytest
import tonnage as tn
from support import run

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
ARRAYS = {"a": np.ones(9), "b": np.ones(9)}


def acl(group):
    """The owner and the user 1234 may read and write, and others nothing."""
    nobody = 2**32 - 1
    entries = (1, 6, nobody), (2, 6, 1234), (4, group, nobody), (16, 6, nobody), (32, 0, nobody)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)


def set_acl(path, value, kind=ACCESS):
    try:
        os.setxattr(path, kind, value)
    except OSError:
        pytest.skip("this file system has no ACLs")


def access_to(path):
    return path.stat().st_mode & 0o777, ACCESS in os.listxattr(path) and os.getxattr(path, ACCESS)


def test_a_file_and_the_shards_that_replace_it_keep_its_acl(tmp_path):
    tn.save(path := tmp_path / "model.safetensors", ARRAYS)
    set_acl(path, acl(group=0))
    for options, files in ({}, 1), ({"shard_bytes": 1}, 3), ({"shard_bytes": 1}, 3):
        tn.save_async(path, ARRAYS, **options).result()
        assert [access_to(each) for each in tmp_path.iterdir()] == [(0o660, acl(group=0))] * files


def test_only_a_new_file_inherits_its_folders_acl(tmp_path):
    tn.save(old := tmp_path / "old.safetensors", ARRAYS)
    old.chmod(0o640)
    set_acl(tmp_path, acl(group=0), DEFAULT)
    tn.save(old, ARRAYS)
    tn.save(new := tmp_path / "new.safetensors", ARRAYS)
    assert (access_to(old), access_to(new)) == ((0o640, False), (0o660, acl(group=0)))


@pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can give a file a group that isn't its own"
)
def test_the_savers_group_does_not_get_the_rights_of_the_old_one(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    folder.chmod(0o777)
    for name in "plain", "barred", "listed":
        tn.save(folder / name, ARRAYS)
    (folder / "barred").chmod(0o604)
    (folder / "plain").chmod(0o664)
    set_acl(folder / "listed", acl(group=4))
    code = """
        import os, sys
        import tonnage as tn
        os.chdir(sys.argv[1])
        tn.save("warm", {})
        os.setgroups([]), os.setgid(1234), os.setuid(1234)
        for name in "plain", "barred", "listed":
            tn.save(name, {})
    """
    run(tmp_path, code, folder)
    assert access_to(folder / "plain") == (0o644, False)
    assert access_to(folder / "barred") == (0o600, False)
    assert access_to(folder / "listed") == (0o660, acl(group=0))


def test_a_side_files_copy_does_not_take_an_acls_mask_for_the_groups_rights(tmp_path):
    (source := tmp_path / "source").mkdir()
    tn.save(source / "model.safetensors", ARRAYS)
    for name in "config.json", "vocab.json":
        (source / name).write_text("{}")
    set_acl(source / "vocab.json", acl(group=0))
    tn.open(source).save(f"{tmp_path}/copy/")
    assert access_to(tmp_path / "copy/vocab.json") == (0o600, False)

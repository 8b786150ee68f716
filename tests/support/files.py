"""Finding and damaging a checkpoint's files."""

import glob
import os

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def data_files(prefix):
    return sorted(glob.glob(glob.escape(prefix) + ".data-*"))


def file_sizes(prefix):
    return [os.path.getsize(path) for path in data_files(prefix)]


def flip(path, offset=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def inodes(prefix):
    return {os.stat(path).st_ino for path in data_files(prefix)}


def rot(path, offset):
    """Flips a bit as a failing disk would, which leaves the file's time alone."""
    before = os.stat(path)
    flip(path, offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def on_disk(folder):
    """The numbers of the checkpoints that have any file."""
    return sorted(
        {int(name.split(".")[0][5:]) for name in os.listdir(folder) if name[:5] == "ckpt-"}
    )

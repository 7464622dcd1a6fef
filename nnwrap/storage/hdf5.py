"""Open an HDF5 file for reading, with HDF5's lock where the file system has one."""

import os

import h5py

from nnwrap.storage.contents import FilePath

# HDF5 itself overlooks only ENOSYS. It says the second when this process has the file open without a lock.
_NO_LOCK = ("unable to lock file", "file locking flag values don't match")


def open_hdf5(path: FilePath, **options: object) -> h5py.File:
    """`h5py.File(path, "r", **options)`. Raises BlockingIOError if another process has it open for writing."""
    try:
        return h5py.File(path, "r", **options)
    except BlockingIOError as error:
        raise BlockingIOError(error.errno, "Another process has the file open for writing", os.fspath(path)) from None
    except OSError as error:
        if not any(words in str(error) for words in _NO_LOCK):
            raise
    return h5py.File(path, "r", locking=False, **options)

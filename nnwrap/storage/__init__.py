"""Parameter files: plain HDF5, written atomically and verified on load. Knows only arrays and text."""

from nnwrap.storage.contents import FORMAT_VERSION, Contents
from nnwrap.storage.foreign import foreign_kind
from nnwrap.storage.matching import LoadReport, match_parameters, select_names
from nnwrap.storage.reader import load_parameters, read_file, read_metadata
from nnwrap.storage.reports import diff_files, inspect_file
from nnwrap.storage.saver import Saver
from nnwrap.storage.writer import save_parameters, update_checksums, write_file

__all__ = [
    "FORMAT_VERSION",
    "Contents",
    "LoadReport",
    "Saver",
    "diff_files",
    "foreign_kind",
    "inspect_file",
    "load_parameters",
    "match_parameters",
    "read_file",
    "read_metadata",
    "save_parameters",
    "select_names",
    "update_checksums",
    "write_file",
]
